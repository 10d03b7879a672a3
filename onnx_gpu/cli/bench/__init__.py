"""`onnx-gpu bench`."""
