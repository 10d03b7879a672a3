"""Small programs that use onnx_gpu. Each runs on its own."""
