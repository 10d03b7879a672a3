"""What the two ctypes layers share."""

import ctypes
import sys
from collections.abc import Callable, Mapping
from typing import Any

from onnx_gpu.device import health
from onnx_gpu.device.libraries import MissingLibrary
from onnx_gpu.errors import EPFail


class StatusError(EPFail):
    """A library function returned a status other than success, and other than a lack of memory."""


class Unsupported(StatusError):
    """The status says that the library does not take these arguments, so it never will."""


class Owned:
    """An object of a library's, destroyed when collected. `weakref.finalize` would cost more than making one does."""

    ptr = 0
    _destroy: Callable[[int], int]

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self.ptr and not is_finalizing() and not health.is_forked():
            self._destroy(self.ptr)


def declare(library: ctypes.CDLL, signatures: Mapping[str, tuple[Any, ...]]) -> ctypes.CDLL:
    """Give each function its result and parameter types. Without them ctypes cuts addresses to 32 bits."""
    for name, (result, *parameters) in signatures.items():
        try:
            function = getattr(library, name)
        except AttributeError as error:
            raise MissingLibrary(f"{library._name} is too old: it has no {name}") from error
        function.restype, function.argtypes = result, parameters
    return library
