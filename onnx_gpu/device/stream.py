"""Streams, events, and the faults that queued work reports once it has run."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from onnx_gpu.device import driver, health
from onnx_gpu.device.arena import LastUses
from onnx_gpu.device.device import get_device
from onnx_gpu.errors import InvalidArgument, OnnxGpuError

LEGACY_STREAM, PER_THREAD_STREAM = 1, 2  # CUDA's handles for its two kinds of default stream


class StreamId(NamedTuple):
    """Tells streams apart, which a handle does not: default streams have theirs on every GPU and in every thread."""

    device_id: int
    ptr: int
    thread: int = 0  # only for a per-thread stream


class _ThisThread(threading.local):
    _numbers = itertools.count(1)

    def __init__(self) -> None:
        # Not `get_ident`: a new thread gets that of one which has ended, whose stream may still be at work.
        self.number = next(self._numbers)


_this_thread = _ThisThread()


def destroy_with(owner: object, destroy: Callable[[int], None], handle: int) -> None:
    """Destroy a handle of the current device when its owner is collected, in whichever thread that happens.

    At exit that is left to the driver, which may be gone.
    """
    context = driver.read_context()

    def destroy_quietly() -> None:
        with contextlib.suppress(OnnxGpuError):  # a broken context is reported by the next real call
            previous = driver.read_context()
            driver.bind_context(context)
            try:
                destroy(handle)
            finally:
                driver.bind_context(previous)

    weakref.finalize(owner, destroy_quietly).atexit = False


class _StreamLife:
    """An owned stream is destroyed when this is collected."""


class Fence:
    """The driver's side of an `Event`. Arenas hold fences, so one refers to nothing that can keep a block alive."""

    def __init__(self, stream: Stream, timing: bool) -> None:
        self._spare_events: list[int] | None = None
        self._stream_life = stream._life  # streams are told apart by pointer, so this one's must not be reused yet
        self.seen_done = False
        device = self._device = stream._device
        with device.current():
            if timing:
                self.ptr = driver.create_event(timing=True)
                destroy_with(self, driver.destroy_event, self.ptr)
            else:
                self.ptr, self._spare_events = device.take_event(), device.spare_events
            driver.record_event(self.ptr, stream.ptr)

    def __del__(self) -> None:
        if self._spare_events is not None:
            self._spare_events.append(self.ptr)

    def order_before(self, stream: Stream) -> None:
        if not self.seen_done:
            with stream._device.current():
                driver.order_stream_after(stream.ptr, self.ptr)

    @property
    def done(self) -> bool:
        if not self.seen_done:
            with self._device.current():
                if driver.query_event(self.ptr):
                    self.seen_done = True
        return self.seen_done

    def is_surely_done(self) -> bool:
        """For bookkeeping that must not fail halfway."""
        try:
            return self.done
        except OnnxGpuError:
            return False

    def wait(self) -> None:
        if health.losses:
            health.check(self._device.id)
        if not self.seen_done:
            with self._device.current():
                driver.wait_for_event(self.ptr)
            self.seen_done = True


class Event:
    """A point in a stream. Make one with `Stream.record`."""

    _stream: Stream | None = None  # whose faults it raises, if that made it

    def __init__(self, stream: Stream, *, timing: bool = False) -> None:
        self._timing = timing
        self._fence = Fence(stream, timing)

    @property
    def ptr(self) -> int:
        """The `cudaEvent_t`."""
        return self._fence.ptr

    @property
    def done(self) -> bool:
        """Whether the stream has passed this point. Never waits."""
        if health.losses:
            health.check(self._fence._device.id)
        return self._fence.done

    def synchronize(self) -> None:
        """Wait until the stream has passed this point, and raise any error of the runs before it."""
        self._wait()
        if self._stream:
            self._stream._unchecked.raise_finished_faults()

    def elapsed_ms(self, end: Event) -> float:
        """Wait for `end`, and return the device's time from this event to it."""
        if not (self._timing and end._timing):
            raise InvalidArgument("elapsed_ms needs two events made by record(timing=True)")
        self._wait()
        end._wait()
        with self._fence._device.current():
            return driver.time_events(self.ptr, end.ptr)

    def _wait(self) -> None:
        self._fence.wait()


class Stream:
    """An ordered queue of work on one GPU. It does not synchronise with CUDA's default stream."""

    def __init__(self, device_id: int = 0) -> None:
        with get_device(device_id).current():
            self._adopt(driver.create_stream(), device_id)
            destroy_with(self._life, driver.destroy_stream, self._ptr)

    @classmethod
    def from_pointer(cls, ptr: int, device_id: int = 0) -> Stream:
        """Wrap another library's `cudaStream_t`, which must outlive the wrapper.

        With `cudaStreamPerThread`, each thread that uses the wrapper queues on its own stream. `synchronize` and
        `record` then cover that thread's stream, and all that other threads have queued through this wrapper.
        """
        stream = cls.__new__(cls)
        stream._adopt(ptr, device_id)
        return stream

    def _adopt(self, ptr: int, device_id: int) -> None:
        self._ptr = ptr
        self._life = _StreamLife()
        self._device = get_device(device_id)
        self._unchecked = WorkQueue()
        self._fixed_id = None if ptr == PER_THREAD_STREAM else StreamId(device_id, ptr)
        self._work_by_thread = LastUses()  # empty unless it is the per-thread stream

    @property
    def _id(self) -> StreamId:
        """Of the stream that the handle means in the calling thread."""
        return self._fixed_id or StreamId(self._device.id, self._ptr, _this_thread.number)

    @property
    def ptr(self) -> int:
        """The `cudaStream_t`."""
        return self._ptr

    @property
    def device_id(self) -> int:
        return self._device.id

    def record(self, *, timing: bool = False) -> Event:
        """Mark the end of the work queued so far."""
        self._work_by_thread.order_before(self)
        event = Event(self, timing=timing)
        event._stream = self
        return event

    def wait(self, event: Event) -> None:
        """Make later work on this stream wait for `event`. The host does not wait."""
        with self._device.current():
            driver.order_stream_after(self._ptr, event.ptr)

    def synchronize(self) -> None:
        """Wait for the work queued so far, and raise any error that it met."""
        with self._device.current():
            self._work_by_thread.order_before(self)
            driver.wait_for_stream(self._ptr)
        self._unchecked.raise_finished_faults()

    def _drain(self) -> None:
        """After a failure that leaves queued work without a fence, whose memory is about to be let go."""
        with contextlib.suppress(OnnxGpuError), self._device.current():
            driver.wait_for_stream(self._ptr)

    def __repr__(self) -> str:
        return f"Stream(device_id={self.device_id}, ptr={self._ptr:#x})"


@functools.cache
def default_stream(device_id: int) -> Stream:
    """CUDA's legacy default stream, on which other libraries queue their work unless they are told otherwise."""
    return Stream.from_pointer(LEGACY_STREAM, device_id)


# Work that reads a failed run's results shares its fault, and one report serves for all of it.
_reported_faults: weakref.WeakSet[OnnxGpuError] = weakref.WeakSet()

# Once one thread has read an error record, its memory serves another run. So no other thread may still be reading it.
_settling = threading.RLock()


class Work:
    """All that has been queued on a stream up to now.

    `read_fault` is called once the work has run, and `keep_alive` is referenced until then. If any of the work that it
    `follows` has failed, so has this.
    """

    _serials = itertools.count()
    _unreported: WorkQueue | None = None

    def __init__(
        self,
        stream: Stream,
        read_fault: Callable[[], OnnxGpuError | None] | None = None,
        keep_alive: object = None,
        follows: Iterable[Work] = (),
    ) -> None:
        try:
            self.fence = Fence(stream, timing=False)
        except BaseException:
            stream._drain()
            raise
        self.stream_id = stream._id
        if self.stream_id.thread:
            stream._work_by_thread.note(self)
        self._serial = next(self._serials)
        self._read_fault = read_fault
        self._keep_alive = keep_alive
        self._suspects = [work for work in follows if work.may_fail] if follows else []
        self._fault: OnnxGpuError | None = None
        if read_fault or self._suspects or keep_alive is not None:
            stream._unchecked.add(self)

    @property
    def may_fail(self) -> bool:
        return bool(self._suspects) or self._read_fault is not None or self._fault is not None

    @property
    def reported(self) -> bool:
        return self._fault in _reported_faults

    def without_own_fault(self, stream: Stream) -> Work:
        """For memory that the work leaves as it was if it fails. A reader is told only if nobody else has been."""
        other = copy.copy(self)
        other._read_fault, other._keep_alive, other._unreported = None, None, stream._unchecked
        return other

    def order_before(self, stream: Stream) -> None:
        if stream._id != self.stream_id:
            self.fence.order_before(stream)

    def finish(self) -> OnnxGpuError | None:
        """Wait for the work, and return its fault."""
        if not self._suspects:
            self._settle()
            return self._fault
        chain, pending = {self}, [self]  # without recursion, since the host may be thousands of runs ahead
        while pending:
            earlier = [work for work in pending.pop()._suspects if work not in chain]
            chain.update(earlier)
            pending += earlier
        for work in sorted(chain, key=lambda work: work._serial):
            work._settle()
        return self._fault

    def _settle(self) -> None:
        self.fence.wait()
        if self._read_fault or self._suspects:
            with _settling:
                inherited = [work._fault for work in self._suspects if work._fault]
                if fault := inherited[0] if inherited else self._read_fault and self._read_fault():
                    self._fault = self._fault or fault
                self._read_fault, self._suspects = None, []
        self._keep_alive = None

    def wait(self) -> None:
        """Wait for the work, and raise its fault. Every call raises it, so that no reader trusts the results."""
        if fault := self.finish():
            _reported_faults.add(fault)
            raise type(fault)(fault.reason)
        if self._unreported:
            self._unreported.raise_finished_faults()


class WorkQueue:
    """Work whose fault, if it has one, nobody has been told of."""

    def __init__(self) -> None:
        self._pending: deque[Work] = deque()
        self._faulty: deque[Work] = deque()
        self._lock = threading.Lock()

    def add(self, work: Work) -> None:
        with self._lock:
            try:  # noqa: SIM105  (`suppress` costs three calls)
                self._collect_finished()
            except OnnxGpuError:
                pass  # the work is queued by now, and its maker must go on to note that
            self._pending.append(work)

    @property
    def may_fail(self) -> bool:
        with self._lock:
            return any(work.may_fail and not work.reported for work in (*self._pending, *self._faulty))

    def raise_finished_faults(self) -> None:
        if not (self._pending or self._faulty or self._lock.locked()):
            return
        with self._lock:
            self._collect_finished()
            while self._faulty:
                work = self._faulty.popleft()
                if not work.reported:
                    work.wait()

    def _collect_finished(self) -> None:
        while self._faulty and self._faulty[0].reported:
            self._faulty.popleft()
        while self._pending and self._pending[0].fence.done:
            work = self._pending[0]
            if work.finish() and not work.reported:
                self._faulty.append(work)
            self._pending.popleft()
