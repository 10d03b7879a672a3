"""The CPU provider beside onnxruntime's, each on one thread."""
