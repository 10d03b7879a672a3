"""Launch records: device work with every address resolved, and the two ways to submit it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from onnx_gpu.device import driver
from onnx_gpu.device.stream import Stream, destroy_with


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
    issue: Callable[[Stream], None]


def issue_all(launches: Sequence[Launch], stream: Stream) -> None:
    for launch in launches:
        launch.issue(stream)


class Graph:
    """Launches captured once, to be replayed as one submission. It keeps none of their memory alive."""

    def __init__(self, launches: Sequence[Launch], capture_stream: Stream) -> None:
        self._launches = launches  # they hold the library plans that the graph runs
        self._handle = driver.capture_graph(capture_stream.ptr, lambda: issue_all(launches, capture_stream))
        destroy_with(self, driver.destroy_graph, self._handle)

    def replay(self, stream: Stream, stands_for: Callable[[], Sequence[Launch]]) -> None:
        """`stands_for` builds the direct launches that this replay replaces.

        They state the caller's promise: the same arguments as were captured, and the regions of this run, which differ
        where an address comes from the parameter block. Building them costs what replay saves, so only checkers do.
        """
        driver.launch_graph(self._handle, stream.ptr)
