"""Times launches with events, and places them on the host's clock once they have run."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from onnx_gpu.device import health
from onnx_gpu.device.stream import Event, Stream, StreamId, id_of
from onnx_gpu.errors import EPFail

_Label = TypeVar("_Label")

_MAX_UNREAD_LAUNCHES = 4096  # each holds an event, so a host that is further ahead than this waits
_ANCHOR_LIFE_NS = 10**9  # times between events are float32, and the two clocks drift


class Interval(NamedTuple):
    stream: StreamId
    start_ns: int  # by `time.perf_counter_ns`
    end_ns: int


_Anchor: TypeAlias = tuple[Event, int]  # one moment on both clocks


class Timeline(Generic[_Label]):
    """`report` gets each launch's label and interval, from one thread at a time."""

    def __init__(self, report: Callable[[_Label, Interval], None]) -> None:
        self._report = report
        self._anchors: dict[int, _Anchor] = {}
        # The events are those before the first launch, and after each.
        self._unread: deque[tuple[list[Event], list[_Label], StreamId, _Anchor]] = deque()
        self._unread_count = 0
        self._latest_end_ns: dict[StreamId, int] = {}
        self._lock = threading.Lock()

    def issue_timed(self, launches: Iterable[tuple[_Label, Callable[[], None]]], stream: Stream) -> None:
        """Call each function, which queues work on `stream`, between two events."""
        # Under the lock, or threads that share a stream would time each other's launches.
        with self._lock:
            self._read(keep=_MAX_UNREAD_LAUNCHES)
            anchor, events, labels = self._anchor(stream.device_id), [Event(stream, timing=True)], []
            for label, issue in launches:
                issue()
                events.append(Event(stream, timing=True))
                labels.append(label)
            self._unread.append((events, labels, id_of(stream), anchor))
            self._unread_count += len(labels)

    def finish(self) -> None:
        """Wait for all launches, and report them. A device that has failed leaves out the rest."""
        with contextlib.suppress(EPFail):
            health.check()
            with self._lock:
                self._read(keep=-1)

    def _anchor(self, device_id: int) -> _Anchor:
        anchor = self._anchors.get(device_id)
        if anchor is None or time.perf_counter_ns() - anchor[1] > _ANCHOR_LIFE_NS:
            event = Stream(device_id).record(timing=True)  # on an idle stream, so that no queued run is waited for
            event.synchronize()
            anchor = self._anchors[device_id] = event, time.perf_counter_ns()
        return anchor

    def _read(self, keep: int) -> None:
        while self._unread and (self._unread_count > keep or self._unread[0][0][-1].done):
            events, labels, stream, (anchor, anchor_ns) = self._unread.popleft()
            self._unread_count -= len(labels)
            first_ns = anchor_ns + _elapsed_ns(anchor, events[0])
            start_ns = first_ns = max(first_ns, self._latest_end_ns.get(stream, 0))  # anchors differ a little
            for label, event in zip(labels, events[1:], strict=True):
                end_ns = self._latest_end_ns[stream] = first_ns + _elapsed_ns(events[0], event)
                self._report(label, Interval(stream, start_ns, end_ns))
                start_ns = end_ns


def _elapsed_ns(start: Event, end: Event) -> int:
    return round(start.elapsed_ms(end) * 1e6)
