"""Devices, streams, memory and tensors. This layer knows no operator, and only `driver` and `nvrtc` touch CuPy."""
