"""Real programs that are written for onnxruntime, each run in its own environment by `make clients`."""
