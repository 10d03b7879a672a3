"""The CPU provider beside onnxruntime's, with their default threads and with one."""
