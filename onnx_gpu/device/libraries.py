"""Finds NVIDIA's shared libraries, of the same CUDA major version as CuPy."""

import ctypes
import functools
import importlib.util
from pathlib import Path

from onnx_gpu.device import driver
from onnx_gpu.errors import EPFail


class MissingLibrary(EPFail):
    """A library is not installed, or is too old."""


def cuda_major() -> int:
    return driver.runtime_version() // 1000


@functools.cache
def load_library(name: str) -> ctypes.CDLL:
    """Load `nvrtc`, `cublasLt` or `cudnn`. Every caller gets the same object."""
    try:
        from cuda import pathfinder

        _preload_matching_wheel(name)
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib(name).abs_path)
    except (ImportError, OSError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise MissingLibrary(
            f"the library lib{name} is missing ({cause}); install onnx-gpu with its cuda{cuda_major()} extra"
        ) from error


def _preload_matching_wheel(name: str) -> None:
    """With CUDA 12 and 13 wheels side by side, pathfinder picks 13 unless the other is already loaded."""
    wheels = importlib.util.find_spec("nvidia")
    for folder in (wheels.submodule_search_locations or ()) if wheels else ():
        for path in Path(folder).glob(f"*/lib/lib{name}.so.{cuda_major()}"):
            # NVRTC 13.0 does not look beside itself for its builtins, and pathfinder helps only a library it loads.
            for builtins in path.parent.glob(f"lib{name}-builtins.so.*"):
                ctypes.CDLL(str(builtins))
            ctypes.CDLL(str(path))
            return
