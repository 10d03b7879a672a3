"""The libraries' handles, which one thread at a time may use."""

import ctypes
import weakref
from collections import deque
from collections.abc import Callable

from onnx_gpu.device.device import Device
from onnx_gpu.providers.cuda.libraries import cublaslt_api, cudnn_api

# Destroying a handle waits for the whole device, and that ruins a capture under way in any thread. The collector can
# run at any time, so it only puts handles here. There are never more of them than were once in use together.
_idle_handles: dict[tuple[Device, str], deque[int]] = {}


class LibraryHandles:
    """One run state's handles. Each is acquired at first use, and passes to a later owner when this is collected."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._held: dict[str, int] = {}

    def cublaslt(self) -> int:
        return self._held.get("cublasLtCreate") or self._acquire(cublaslt_api.call, "cublasLtCreate")

    def cudnn(self) -> int:
        return self._held.get("cudnnCreate") or self._acquire(cudnn_api.call, "cudnnCreate")

    def _acquire(self, call: Callable[..., None], create: str) -> int:
        idle = _idle_handles.setdefault((self.device, create), deque())
        try:
            handle = idle.pop()
        except IndexError:
            created = ctypes.c_void_p()
            with self.device.current():
                self.device.making_room(lambda: call(create, ctypes.byref(created)))
            handle = created.value or 0
        weakref.finalize(self, idle.append, handle).atexit = False
        self._held[create] = handle
        return handle
