"""`onnx-gpu explain`."""
