"""Plans for a GPU that need not be there, for `onnx-gpu explain`. Nothing here touches a driver or a library."""
