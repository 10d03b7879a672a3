"""A stand-in for libnvidia-ml, under the real `pynvml`. Names, parameters and statuses are those of `nvml.h`."""

import ctypes
from typing import Any

from tests.emulator.gpu import EmulatedGpu

_SUCCESS, _UNINITIALIZED, _NOT_FOUND = 0, 1, 6


class NvmlLibrary:
    """A result comes back through a `ctypes.byref`, whose `_obj` is what it points at."""

    def __init__(self, gpu: EmulatedGpu) -> None:
        self._gpu = gpu
        self.initialisations = 0

    def nvmlInitWithFlags(self, flags: int) -> int:
        self.initialisations += 1
        return _SUCCESS

    def nvmlShutdown(self) -> int:
        if not self.initialisations:
            return _UNINITIALIZED
        self.initialisations -= 1
        return _SUCCESS

    def nvmlDeviceGetHandleByPciBusId_v2(self, pciBusId: ctypes.c_char_p, device: Any) -> int:
        if not self.initialisations:
            return _UNINITIALIZED
        for device_id in range(self._gpu.device_count):
            if self._gpu.bus_id(device_id).encode() == pciBusId.value:
                ctypes.c_void_p.from_buffer(device._obj).value = device_id + 1  # a handle is never null
                return _SUCCESS
        return _NOT_FOUND

    def nvmlDeviceGetMemoryInfo(self, device: Any, memory: Any) -> int:
        total, used = self._gpu.properties["totalGlobalMem"], self._gpu.memory.bytes_allocated(_device_id(device))
        memory._obj.total, memory._obj.used, memory._obj.free = total, used, total - used
        return _SUCCESS if self.initialisations else _UNINITIALIZED

    def nvmlDeviceGetUtilizationRates(self, device: Any, utilization: Any) -> int:
        utilization._obj.gpu = self._gpu.load_percent.get(_device_id(device), 0)
        return _SUCCESS if self.initialisations else _UNINITIALIZED


def _device_id(handle: Any) -> int:
    return ctypes.c_void_p.from_buffer(handle).value - 1


def replace_library(gpu: EmulatedGpu) -> None:
    try:
        import pynvml
    except ImportError:  # then the product has no NVML either
        return
    pynvml.nvmlLib = NvmlLibrary(gpu)
    pynvml._nvmlGetFunctionPointer_cache.clear()
