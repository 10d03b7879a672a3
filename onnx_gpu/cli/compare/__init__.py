"""`onnx-gpu compare`."""
