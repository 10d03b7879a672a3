"""What is installed: the driver, the GPUs, the wheels, and the libraries that would be loaded."""

import ctypes
import importlib.metadata
import os
import re
from dataclasses import dataclass
from typing import Any

from onnx_gpu.device import driver, nvrtc
from onnx_gpu.device.device import why_cuda_is_unusable
from onnx_gpu.device.inventory import DeviceInfo, devices
from onnx_gpu.device.libraries import load_library
from onnx_gpu.errors import EPFail

_PACKAGES = re.compile(
    r"cupy|cuda-pathfinder|nvidia-(cublas|cudnn|cuda-nvrtc|cuda-runtime|ml-py)(-cu[0-9]+)?$|numpy$|onnx(-ir)?$"
    r"|onnxruntime|torch$"
)


@dataclass
class Library:
    version: str | None = None
    cuda: int | None = None  # the major version that it was built for
    path: str | None = None
    error: str | None = None


@dataclass
class Installation:
    why_cuda_is_unusable: str | None
    driver_cuda: str | None  # the newest version that the driver supports
    cupy_cuda: str | None  # the version that CuPy was built for
    cupy_error: str | None
    visible_devices: str | None  # CUDA_VISIBLE_DEVICES
    gpus: list[DeviceInfo]
    packages: dict[str, str]
    libraries: dict[str, Library]


def inspect_installation() -> Installation:
    try:
        cupy_cuda, cupy_error, driver_version = _dotted(driver.runtime_version()), None, driver.read_driver_version()
    except (ImportError, EPFail) as error:
        is_absent = isinstance(error, ImportError) and error.name == "cupy"
        cupy_cuda, cupy_error, driver_version = None, None if is_absent else str(error).strip(), _ask_driver()
    return Installation(
        why_cuda_is_unusable(),
        _dotted(driver_version) if driver_version else None,
        cupy_cuda,
        cupy_error,
        os.environ.get("CUDA_VISIBLE_DEVICES"),
        devices(),
        installed_packages(),
        _libraries() if cupy_cuda else {},  # CuPy's version decides which are loaded
    )


def installed_packages() -> dict[str, str]:
    names = ((re.sub(r"[-_.]+", "-", each.name or "").lower(), each) for each in importlib.metadata.distributions())
    found: dict[str, str] = {}
    for name, distribution in names:
        if _PACKAGES.match(name):
            found.setdefault(name, distribution.version)  # the first on the path is the one that is imported
    return dict(sorted(found.items()))


def _dotted(cuda_version: int) -> str:
    return f"{cuda_version // 1000}.{cuda_version % 1000 // 10}"


def _ask_driver() -> int:
    """Without CuPy. This one call needs no `cuInit`."""
    version = ctypes.c_int()
    try:
        status = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        return 0
    return version.value if status == 0 else 0


def _libraries() -> dict[str, Library]:
    found = {"NVRTC": _library("nvrtc"), "cuBLASLt": _library("cublasLt")}
    # cuDNN aborts the process if it looks for cuBLASLt and does not find it.
    return found | {"cuDNN": Library(error="it needs cuBLASLt") if found["cuBLASLt"].error else _library("cudnn")}


def _library(name: str) -> Library:
    try:
        loaded = load_library(name)
        if name == "nvrtc":
            major, minor = nvrtc.version()
            nvrtc.compile_ptx("__global__ void probe() {}", ())  # its builtins are a library of their own
            return Library(f"{major}.{minor}", major, loaded._name)
        version = _size_from(loaded, f"{name}GetVersion")
        cuda = _size_from(loaded, f"{name}GetCudartVersion") // 1000
    except EPFail as error:
        return Library(error=error.reason)
    except (ImportError, AttributeError, RuntimeError) as error:
        return Library(error=str(error))
    return Library(f"{version // 10000}.{version // 100 % 100}.{version % 100}", cuda, loaded._name)


def _size_from(library: Any, function_name: str) -> int:
    function = library[function_name]  # by item, which gives a new object and so leaves other users' alone
    function.restype = ctypes.c_size_t
    return int(function())
