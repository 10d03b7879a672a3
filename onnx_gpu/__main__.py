"""`python -m onnx_gpu` is the `onnx-gpu` command."""

from onnx_gpu.cli.main import main

if __name__ == "__main__":
    main()
