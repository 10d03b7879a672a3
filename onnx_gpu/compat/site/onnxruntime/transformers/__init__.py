"""Used only where onnxruntime itself is not installed."""
