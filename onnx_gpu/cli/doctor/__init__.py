"""`onnx-gpu doctor`."""
