"""ONNX's own test suites, run on each provider. `python -m tests.conformance` maintains the expected failures."""
