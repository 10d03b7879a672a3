"""Launch records: device work with every address resolved, and the two ways to submit it."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from onnx_gpu.device import driver
from onnx_gpu.device.stream import Stream, destroy_with
from onnx_gpu.execution.profiling import DeviceLaunch, Profiler
from onnx_gpu.execution.provider import CUDA
from onnx_gpu.ir.structure import NodeLabel

Issue: TypeAlias = Callable[[Stream], None]


class Region(NamedTuple):
    """Device memory that a launch may touch."""

    address: int
    nbytes: int
    read: bool
    written: bool


class Launch(NamedTuple):
    """One kernel or library call. `issue` queues it, and neither allocates nor waits."""

    name: str
    regions: tuple[Region, ...]
    issue: Issue


class Launches:
    """A plan's launches. Running them needs only `issues`, so the rest of each record is made when it is asked for."""

    def __init__(
        self, issues: Sequence[Issue], describe: Callable[[], Sequence[tuple[str, tuple[Region, ...]]]]
    ) -> None:
        self.issues, self._describe = issues, describe

    def __iter__(self) -> Iterator[Launch]:
        return (Launch(*record, issue) for record, issue in zip(self._describe(), self.issues, strict=True))


class Observer:
    """Sees what every thread launches, for as long as it is in `observers`. Each method gives what is to be issued."""

    def issuing(self, launches: Sequence[Launch], stream: Stream) -> Sequence[Launch]:
        """These are about to be queued one by one, or captured."""
        return launches

    def replaying(self, graph: Issue, stands_for: Callable[[], Iterable[Launch]]) -> Issue:
        """`stands_for` builds the launches that the graph replaces: its arguments, with the regions of this run."""
        return graph


observers: list[Observer] = []  # each is given what the one before gave


def issue_all(launches: Iterable[Launch], stream: Stream) -> None:
    for observer in observers:
        launches = observer.issuing(list(launches), stream)
    for issue in _issues_of(launches):
        issue(stream)


def issue_profiled(
    launches: Iterable[Launch], nodes: Iterable[Sequence[NodeLabel]], stream: Stream, profiler: Profiler
) -> None:
    """Like `issue_all`, with a timing event between each launch and the next. `nodes` has those behind each."""
    labelled = [
        (DeviceLaunch(record.name, behind, CUDA), functools.partial(issue_all, [record], stream))
        for record, behind in zip(launches, nodes, strict=True)
    ]
    if labelled:
        profiler.timeline.issue_timed(labelled, stream)


def _issues_of(launches: Iterable[Launch]) -> Sequence[Issue]:
    return launches.issues if isinstance(launches, Launches) else [launch.issue for launch in launches]


class Graph:
    """Launches captured once, to be replayed as one submission. It keeps none of their memory alive."""

    def __init__(self, launches: Iterable[Launch], capture_stream: Stream) -> None:
        self._issues = _issues_of(launches)  # they hold the library setups that the graph runs
        self._handle = driver.capture_graph(capture_stream.ptr, lambda: issue_all(launches, capture_stream))
        destroy_with(self, driver.destroy_graph, self._handle)

    def replay(self, stream: Stream, stands_for: Callable[[], Iterable[Launch]]) -> None:
        graph: Issue = self.launch
        for observer in observers:
            graph = observer.replaying(graph, stands_for)
        graph(stream)

    def launch(self, stream: Stream) -> None:
        """Unseen by any observer."""
        driver.launch_graph(self._handle, stream.ptr)
