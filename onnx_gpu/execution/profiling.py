"""Records what a session does, and writes it as onnxruntime does: in Chrome's trace format, which Perfetto opens."""

import contextlib
import itertools
import json
import logging
import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple, TextIO

import onnx_ir as ir

from onnx_gpu.device.stream import StreamId
from onnx_gpu.device.timeline import Interval, Timeline
from onnx_gpu.errors import Fail, InvalidArgument
from onnx_gpu.ir.structure import NodeLabel
from onnx_gpu.ir.types import dtype_name

MAX_EVENTS = 250_000  # each takes about a kilobyte of memory

_FIRST_STREAM_TRACK = 1 << 30  # above the id of any thread

logger = logging.getLogger("onnx_gpu")


class _Event(NamedTuple):
    category: str
    name: str
    track: int
    start_ns: int  # by `time.perf_counter_ns`
    end_ns: int
    arguments: Mapping[str, Any]


class DeviceLaunch(NamedTuple):
    """A kernel or library call, and the nodes behind it."""

    name: str
    nodes: Sequence[NodeLabel]
    provider: str


class Profiler:
    """Any number of threads may record at once."""

    def __init__(self, prefix: str) -> None:
        self._prefix = os.fspath(prefix)
        if not os.path.isdir(folder := os.path.dirname(self._prefix) or os.curdir):
            raise InvalidArgument(f"profile_file_prefix is {self._prefix!r}, but there is no folder {folder!r}")
        self.start_time_ns = time.time_ns()
        self.is_recording = True  # until the end, or until the trace is full
        self.timeline = Timeline(self._record_launch)
        self._origin_ns = time.perf_counter_ns()
        self._events: list[_Event] = []
        self._stream_tracks: dict[StreamId, int] = {}
        self._is_written = False
        self._adding, self._ending = threading.Lock(), threading.Lock()

    @contextlib.contextmanager
    def span(self, name: str) -> Iterator[None]:
        start_ns = time.perf_counter_ns()
        try:
            yield
        finally:
            self.record_span(name, start_ns)

    def record_span(self, name: str, start_ns: int) -> None:
        """A Session event that ends now."""
        self._add(_Event("Session", name, threading.get_native_id(), start_ns, time.perf_counter_ns(), {}))

    def record_nodes(
        self, nodes: Sequence[ir.Node], provider: str, start_ns: int, inputs: Sequence[Any], outputs: Sequence[Any]
    ) -> None:
        """A Node event, for work that this thread began at `start_ns` and has just finished."""
        end_ns = time.perf_counter_ns()
        shapes = {"input_type_shape": _types_and_shapes(inputs), "output_type_shape": _types_and_shapes(outputs)}
        arguments = _node_arguments(nodes, provider) | shapes
        self._add(_Event("Node", _node_event_name(nodes), threading.get_native_id(), start_ns, end_ns, arguments))

    def end(self) -> str:
        """Wait for queued runs, write the file and return its name. Any later call returns an empty string."""
        with self._ending:
            if self._is_written:
                return ""
            self.timeline.finish()
            with self._adding:
                self.is_recording = False
            try:
                with self._new_file() as file:
                    file.write("[")
                    for position, record in enumerate(self._records()):
                        file.write(f"{',' if position else ''}\n{json.dumps(record)}")
                    file.write("\n]\n")
            except OSError as error:
                raise Fail(f"the profile could not be written, and is kept for another try: {error}") from error
            self._is_written, self._events = True, []
            return file.name

    def _record_launch(self, launch: DeviceLaunch, interval: Interval) -> None:
        """The Node event has the device's time too, so that tools which add those up by operator show the truth."""
        track = self._stream_tracks.setdefault(interval.stream, _FIRST_STREAM_TRACK + len(self._stream_tracks))
        name, arguments = _node_event_name(launch.nodes), _node_arguments(launch.nodes, launch.provider)
        node = _Event("Node", name, track, interval.start_ns, interval.end_ns, arguments)
        own = {"parent_name": name, "stream": str(interval.stream.ptr)}
        self._add(node, node._replace(category="Kernel", name=launch.name, arguments=arguments | own))

    def _add(self, *events: _Event) -> None:
        with self._adding:
            if not self.is_recording:
                return
            if len(self._events) + len(events) < MAX_EVENTS:
                self._events += events
                return
            self.is_recording, now_ns = False, time.perf_counter_ns()
            self._events.append(_Event("Session", "profile_full", threading.get_native_id(), now_ns, now_ns, {}))
        logger.warning("The profile is full at %d events, and records no more.", MAX_EVENTS)

    def _new_file(self) -> TextIO:
        """Sessions that began in the same millisecond must not write over each other's."""
        began = datetime.fromtimestamp(self.start_time_ns / 1e9).astimezone()
        for later in itertools.count():
            stamp = (began + timedelta(milliseconds=later)).strftime("%Y-%m-%d_%H-%M-%S_%f")[:-3]
            with contextlib.suppress(FileExistsError):
                return open(f"{self._prefix}_{stamp}.json", "x", encoding="ascii")
        raise AssertionError

    def _records(self) -> Iterator[dict[str, Any]]:
        process = os.getpid()
        for event in self._events:
            start, end = ((each - self._origin_ns) // 1000 for each in (event.start_ns, event.end_ns))
            where = {"cat": event.category, "pid": process, "tid": event.track}
            yield where | {"dur": end - start, "ts": start, "ph": "X", "name": event.name, "args": event.arguments}
        for stream, track in list(self._stream_tracks.items()):
            # With every key of an ordinary event, since readers of onnxruntime's files expect them.
            where = {"cat": "__metadata", "pid": process, "tid": track}
            of_thread = f" of thread {stream.thread}" if stream.thread else ""
            label = {"name": f"GPU {stream.device_id} stream {stream.ptr:#x}{of_thread}"}
            yield where | {"dur": 0, "ts": 0, "ph": "M", "name": "thread_name", "args": label}


def _node_event_name(nodes: Sequence[ir.Node | NodeLabel]) -> str:
    return f"{nodes[0].name}_kernel_time"


def _node_arguments(nodes: Sequence[ir.Node | NodeLabel], provider: str) -> dict[str, Any]:
    return {
        "op_name": nodes[0].op_type,
        "provider": provider,
        "nodes": [node.name for node in nodes],
        "op_names": [node.op_type for node in nodes],
    }


def _types_and_shapes(values: Sequence[Any]) -> list[dict[str, Sequence[int]]]:
    return [{dtype_name(value.dtype): value.shape} for value in values if hasattr(value, "shape")]
