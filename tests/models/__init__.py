"""Real models, beside onnxruntime. `make test-full` builds and runs them."""
