"""GPUs: whether one can be used, what it is, and the memory that belongs to it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from onnx_gpu.device import driver, health
from onnx_gpu.device.arena import Allocator, Arena, Block, Budget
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


_charged: ContextVar[Budget | None] = ContextVar("charged", default=None)


@contextmanager
def charged_to(budget: Budget | None) -> Iterator[None]:
    """Within this context, allocations that name no budget count against this one."""
    token = _charged.set(budget)
    try:
        yield
    finally:
        _charged.reset(token)


class Device:
    """One GPU. Get it from `get_device`, so that the process has one arena for it."""

    def __init__(self, device_id: int) -> None:
        self.id = device_id
        self.context = 0  # made at first use, since it takes hundreds of megabytes of the GPU's memory
        found = driver.read_properties(device_id)
        self.properties = DeviceProperties(
            name=found["name"].decode(),
            architecture=10 * found["major"] + found["minor"],
            multiprocessors=found["multiProcessorCount"],
            threads_per_multiprocessor=found["maxThreadsPerMultiProcessor"],
            shared_bytes=found["sharedMemPerBlockOptin"],
            memory_bytes=found["totalGlobalMem"],
        )
        reserve, unreserve = map(self._selecting, (driver.allocate_pinned_memory, driver.free_pinned_memory))
        self.pinned_arena = Allocator("pinned host memory", reserve, unreserve)
        reserve, unreserve = map(self._selecting, (driver.allocate_device_memory, driver.free_device_memory))
        self.arena = Allocator(f"memory on GPU {device_id}", reserve, unreserve, self.pinned_arena, self.synchronize)
        self.spare_events: list[int] = []  # every queued run needs one, and making it costs more than recording it

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make this the thread's device, and afterwards restore the context that other CUDA code had, or none."""
        previous = self.select()
        try:
            yield
        finally:
            if previous is not None:
                driver.bind_context(previous)

    def select(self) -> int | None:
        """The first half of `current`, for a run, which would notice its cost. Gives any context to bind afterwards."""
        if health.losses:
            health.check(self.id)
        if not self.context:
            self.context = driver.open_context(self.id)
        if (previous := driver.read_context()) == self.context:
            return None
        driver.bind_context(self.context)
        # To the runtime, no context means GPU 0. So that one's may stay, which spares the thread two calls each time.
        return previous if previous or self.id else None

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
        self.arena.relieve()
        return attempt()

    def trim(self) -> None:
        """Give cached memory back to the driver, if that is possible now. Safe in a finalizer."""
        with suppress(OnnxGpuError):  # the next real call meets it again
            health.check(self.id)
            for arena in self.arena, self.pinned_arena:
                arena.trim(_TRIM_PATIENCE_SECONDS, driver.no_captures)

    def take_event(self) -> int:
        """An event without timing. The device must be current."""
        try:
            while len(self.spare_events) > _MAX_SPARE_EVENTS:
                driver.destroy_event(self.spare_events.pop())
            return self.spare_events.pop()
        except IndexError:  # there is none, or another thread has taken the last
            return driver.create_event(timing=False)

    def allocate(self, nbytes: int, budget: Budget | None = None) -> Block:
        return self.arena.allocate(nbytes, budget or _charged.get())

    def allocate_pinned(self, nbytes: int) -> Block:
        return self.pinned_arena.allocate(nbytes)

    def _selecting(self, call: Callable[[int], Any]) -> Callable[[int], Any]:
        def on_this_device(argument: int) -> Any:
            with self.current():
                return call(argument)

        return on_this_device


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
    if in_use := [each for each in opened if _devices[each].context]:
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
