"""Times onnx_gpu beside other runtimes: `python -m benchmarks.gpu`."""
