"""Stand-ins for the entry points of cuBLASLt and cuDNN that need a driver.

The real libraries still hold and validate the descriptors, and cuDNN really plans. A stand-in gets only C arguments,
reads the problem back from the library, and computes in numpy. It shares no constant with the bindings.
"""

from onnx_gpu.device.libraries import load_library
from onnx_gpu.errors import EPFail
from tests.emulator.libraries.cublaslt import CublasLtStandIn
from tests.emulator.libraries.cudnn import CudnnStandIn
from tests.emulator.libraries.stand_in import Gpu, LibraryMisuse, StandIn

__all__ = ["LibraryMisuse", "install"]

_installed: dict[str, StandIn] = {}


def install(gpu: Gpu) -> None:
    """Send the libraries' work to `gpu`. A library that is not installed stays missing, as it would on hardware."""
    for name, stand_in in ("cublasLt", CublasLtStandIn), ("cudnn", CudnnStandIn):
        if name not in _installed:
            try:
                library = load_library(name)
            except EPFail:
                return  # cuDNN is of no use without cuBLASLt
            _installed[name] = stand_in(library, gpu)
        _installed[name].gpu = gpu
