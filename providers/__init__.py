"""Execution providers. Import them as `onnx_gpu.providers`; the session finds them by name."""
