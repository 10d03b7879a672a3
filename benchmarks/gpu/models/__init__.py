"""The benchmark's models. Each `write` makes an export: the ONNX file, and what its calls take and must give."""
