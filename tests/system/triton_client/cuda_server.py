"""`onnx-gpu`, on a GPU where there is one and on the emulator otherwise."""

import os
import sys

import tests.emulator
from onnx_gpu.cli.main import main
from onnx_gpu.device.device import why_cuda_is_unusable
from tests.emulator.cache import TEST_CACHE

if __name__ == "__main__":
    os.environ.setdefault("ONNX_GPU_CACHE_DIR", str(TEST_CACHE))
    if why_cuda_is_unusable():
        tests.emulator.install()
        print("The GPU is emulated.", flush=True)
    sys.exit(main())
