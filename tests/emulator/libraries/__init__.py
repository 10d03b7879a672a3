"""Stand-ins for the entry points of cuBLASLt and cuDNN that need a driver.

The real libraries still hold and validate the descriptors, and cuDNN really plans. A stand-in gets only C arguments,
reads the problem back from the library, and computes in numpy. It shares no constant with the bindings.
"""

import functools

from onnx_gpu.device.libraries import load_library
from onnx_gpu.errors import EPFail
from tests.emulator import statuses
from tests.emulator.gpu import EmulatedGpu
from tests.emulator.libraries.cublaslt import CublasLtStandIn
from tests.emulator.libraries.cudnn import CudnnStandIn
from tests.emulator.libraries.known_answers import compute_them_always
from tests.emulator.libraries.stand_in import LibraryMisuse, StandIn

__all__ = ["LibraryMisuse", "fail_with", "install"]

_installed: dict[str, StandIn] = {}

# The entry points that use the device, and each library's statuses for a failed allocation and for any other failure.
_FAILABLE = {
    "cublasLt": (
        ("cublasLtCreate", "cublasLtMatmulAlgoGetHeuristic", "cublasLtMatmulAlgoCheck", "cublasLtMatmul"),
        3,
        13,
    ),
    "cudnn": (("cudnnCreate", "cudnnSetStream", "cudnnBackendExecute"), 4004, 5000),
}


def install(gpu: EmulatedGpu) -> None:
    """Send the libraries' work to `gpu`. A library that is not installed stays missing, as it would on hardware."""
    compute_them_always(gpu)
    for name, stand_in in ("cublasLt", CublasLtStandIn), ("cudnn", CudnnStandIn):
        if name not in _installed:
            try:
                library = load_library(name)
            except EPFail:
                return  # cuDNN is of no use without cuBLASLt
            _installed[name] = stand_in(library, gpu)
        _installed[name].gpu = gpu


def fail_with(gpu: EmulatedGpu) -> None:
    """Count the libraries' calls among `gpu`'s, and fail them when it is told to, with statuses of their own."""

    def injected_status(library: str, call: str) -> int:
        calls, allocation_failed, execution_failed = _FAILABLE[library]
        if call not in calls:
            return 0
        with gpu.lock:
            status = gpu.injected_status(call)
        return status and (allocation_failed if status == statuses.OUT_OF_MEMORY else execution_failed)

    for name, stand_in in _installed.items():
        stand_in.injected_status = functools.partial(injected_status, name)
        gpu.failable_calls.update(_FAILABLE[name][0])
