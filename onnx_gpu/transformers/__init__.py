"""Of onnxruntime's package of this name, the one helper that programs use while they run a model."""
