"""The `onnx-gpu` command. See docs/command-line.md."""
