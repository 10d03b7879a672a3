"""GPUs: whether one can be used, what it is, and the memory that belongs to it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from onnx_gpu.device import driver, health
from onnx_gpu.device.arena import Arena, Block, Budget
from onnx_gpu.device.libraries import load_library
from onnx_gpu.errors import EPFail, FallbackWarning, InvalidArgument, OnnxGpuError, OutOfMemory, warn_user

OLDEST_ARCHITECTURE = 75
AMPERE = 80  # the first architecture with bfloat16, TF32 and asynchronous copies
_MAX_SPARE_EVENTS = 64
_TRIM_PATIENCE_SECONDS = 0.25

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class DeviceProperties:
    name: str
    architecture: int  # 90 for compute capability 9.0
    multiprocessors: int
    threads_per_multiprocessor: int
    shared_bytes: int  # the most that a block may ask for
    memory_bytes: int


class _Selection:
    __slots__ = ("_device", "_previous")
    _device: Device

    def __enter__(self) -> None:
        device = self._device
        if health.losses:
            health.check(device.id)
        if not device._context:
            device._context = driver.open_context(device.id)
        self._previous = driver.read_context()
        if self._previous != device._context:
            driver.bind_context(device._context)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        # To the runtime, no context means GPU 0. So that one's may stay, which spares the thread two calls each time.
        if self._previous != self._device._context and (self._previous or self._device.id):
            driver.bind_context(self._previous)


class _Charging(threading.local):
    budget: Budget | None = None


_charging = _Charging()


class ChargedTo:
    """Within this context, the thread's allocations that name no budget count against this one."""

    __slots__ = ("_budget", "_previous")

    def __init__(self, budget: Budget | None) -> None:
        self._budget = budget

    def __enter__(self) -> None:
        self._previous, _charging.budget = _charging.budget, self._budget

    def __exit__(self, *exception: object) -> None:
        _charging.budget = self._previous


class Device:
    """One GPU. Get it from `get_device`, so that the process has one arena for it."""

    def __init__(self, device_id: int) -> None:
        self.id = device_id
        self._context = 0  # made at first use, since it takes hundreds of megabytes of the GPU's memory
        found = driver.read_properties(device_id)
        self.properties = DeviceProperties(
            name=found["name"].decode(),
            architecture=10 * found["major"] + found["minor"],
            multiprocessors=found["multiProcessorCount"],
            threads_per_multiprocessor=found["maxThreadsPerMultiProcessor"],
            shared_bytes=found["sharedMemPerBlockOptin"],
            memory_bytes=found["totalGlobalMem"],
        )
        self.pinned_arena = Arena("pinned host memory", self._reserve_pinned, self._unreserve_pinned)
        self.arena = Arena(
            f"memory on GPU {device_id}", self._reserve, self._unreserve, self.pinned_arena, self.synchronize
        )
        self.spare_events: list[int] = []  # every queued run needs one, and making it costs more than recording it

    def current(self) -> _Selection:
        """Make this the thread's device, and afterwards restore the context that other CUDA code had, or none."""
        selection = _Selection()
        selection._device = self  # an `__init__` would be one more call in every use of the device
        return selection

    def synchronize(self) -> None:
        """Wait for every stream, those of other libraries too."""
        with self.current():
            driver.wait_for_device()

    def raise_if_poisoned(self, error: OnnxGpuError) -> None:
        """For an error of a library's, or one that was met while another device may have been current."""
        with self.current():
            driver.raise_if_poisoned(error.reason)

    def making_room(self, attempt: Callable[[], _Result]) -> _Result:
        """For what the driver or a library allocates by itself: out of memory, it is tried again with more free."""
        with suppress(OutOfMemory):
            return attempt()
        self.arena._relieve()
        return attempt()

    def trim(self) -> None:
        """Give cached memory back to the driver, if that is possible now. Safe in a finalizer."""
        with suppress(OnnxGpuError):  # the next real call meets it again
            health.check(self.id)
            for arena in self.arena, self.pinned_arena:
                arena._trim(_TRIM_PATIENCE_SECONDS, driver.no_captures_within)

    def take_event(self) -> int:
        """An event without timing. The device must be current."""
        try:
            while len(self.spare_events) > _MAX_SPARE_EVENTS:
                driver.destroy_event(self.spare_events.pop())
            return self.spare_events.pop()
        except IndexError:  # there is none, or another thread has taken the last
            return driver.create_event(timing=False)

    def allocate(self, nbytes: int, budget: Budget | None = None) -> Block:
        return self.arena._allocate(nbytes, budget or _charging.budget)

    def allocate_pinned(self, nbytes: int) -> Block:
        return self.pinned_arena._allocate(nbytes)

    def _reserve(self, nbytes: int) -> int:
        with self.current():
            return driver.allocate_device_memory(nbytes)

    def _unreserve(self, address: int) -> None:
        with self.current():
            driver.free_device_memory(address)

    def _reserve_pinned(self, nbytes: int) -> int:
        with self.current():
            return driver.allocate_pinned_memory(nbytes)

    def _unreserve_pinned(self, address: int) -> None:
        with self.current():
            driver.free_pinned_memory(address)


_devices: dict[int, Device] = {}
_devices_lock = threading.Lock()


def get_device(device_id: int = 0) -> Device:
    """Raises EPFail with the cause where CUDA cannot be used, and InvalidArgument for a GPU that is not there."""
    if health.losses:
        health.check(device_id)
    if device := _devices.get(device_id):
        return device
    with _devices_lock:
        if device_id not in _devices:
            _devices[device_id] = _open_device(device_id)
        return _devices[device_id]


def get_arena(device_id: int = 0) -> Arena:
    """The arena behind every session and `DeviceTensor` on one GPU."""
    return get_device(device_id).arena


def chosen_or_any_gpu(device_id: int | None) -> int:
    """For what needs a context, but on no particular GPU: one that has a context, or is about to, or else GPU 0."""
    if device_id is not None:
        return device_id
    health.check()
    opened = sorted(_devices.keys() - health.losses.keys())
    if in_use := [each for each in opened if _devices[each]._context]:
        return in_use[0]
    return next(filter(driver.look_for_context, range(_count_usable_devices())), opened[0] if opened else 0)


def why_cuda_is_unusable() -> str | None:
    try:
        health.check()
    except health.CudaLost as error:  # the GPU that the program has seen would otherwise vanish without a word
        warn_user(error.reason, FallbackWarning)
        return error.reason
    try:
        count = _count_usable_devices()
        for device_id in range(count):
            if device_id in _devices or _why_too_old(Device(device_id)) is None:
                return None
        return _why_too_old(Device(0))
    except OnnxGpuError as error:
        return error.reason


def _open_device(device_id: int) -> Device:
    count = _count_usable_devices()
    if not isinstance(device_id, int) or not 0 <= device_id < count:
        raise InvalidArgument(f"there is no GPU {device_id!r}: the visible ones are numbered 0 to {count - 1}")
    device = Device(device_id)
    if reason := _why_too_old(device):
        raise EPFail(reason)
    return device


def _count_usable_devices() -> int:
    try:
        runtime_version = driver.runtime_version()
    except ImportError as error:
        problem = "is not installed" if error.name == "cupy" else f"could not be imported ({str(error).strip()})"
        raise EPFail(f"CuPy {problem}; install onnx-gpu with its cuda12 or cuda13 extra") from error
    driver_version = driver.read_driver_version()
    if driver_version == 0:
        raise EPFail("no NVIDIA driver was found")
    if driver_version // 1000 < runtime_version // 1000:
        raise EPFail(
            f"the NVIDIA driver is too old: it supports CUDA {driver_version // 1000}.{driver_version % 1000 // 10}, "
            f"and the installed CuPy needs CUDA {runtime_version // 1000}"
        )
    count = driver.count_devices()
    if count == 0:
        raise EPFail("the NVIDIA driver reports no GPU")
    load_library("nvrtc")
    return count


def _why_too_old(device: Device) -> str | None:
    if device.properties.architecture >= OLDEST_ARCHITECTURE:
        return None
    return (
        f"{device.properties.name} has compute capability {device.properties.architecture / 10}, "
        f"and {OLDEST_ARCHITECTURE / 10} is the oldest supported"
    )
