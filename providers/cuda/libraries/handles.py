"""The libraries' handles, which one thread at a time may use."""

import weakref
from collections import deque
from collections.abc import Callable

from onnx_gpu.device.device import Device
from onnx_gpu.providers.cuda.libraries import cublaslt_api, cudnn_api

_Create = Callable[[], int]

# Destroying a handle waits for the whole device, and that ruins a capture under way in any thread. The collector can
# run at any time, so it only puts handles here. There are never more of them than were once in use together.
_idle_handles: dict[tuple[Device, _Create], deque[int]] = {}


class LibraryHandles:
    """One run state's handles. Each is acquired at first use, and passes to a later owner when this is collected."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._held: dict[_Create, int] = {}

    def cublaslt(self) -> int:
        return self._held.get(cublaslt_api.create_handle) or self._acquire(cublaslt_api.create_handle)

    def cudnn(self) -> int:
        return self._held.get(cudnn_api.create_handle) or self._acquire(cudnn_api.create_handle)

    def _acquire(self, create: _Create) -> int:
        idle = _idle_handles.setdefault((self.device, create), deque())
        try:
            handle = idle.pop()
        except IndexError:
            with self.device.current():
                handle = self.device.making_room(create)
        weakref.finalize(self, idle.append, handle).atexit = False
        self._held[create] = handle
        return handle
