"""Listens to the product for what a driver is never told: each launch's regions, and where the arena's blocks lie."""

import functools
from collections.abc import Callable, Iterable, Sequence

from onnx_gpu.device.arena import Arena, Block, Budget, _Span
from onnx_gpu.device.stream import Stream
from onnx_gpu.providers.cuda.launch import Issue, Launch, Observer
from tests.emulator.gpu import EmulatedGpu
from tests.emulator.streams import Command


class LaunchChecker(Observer):
    """Holds each launch to its regions, and each replay to the launches that it stands for."""

    def __init__(self, gpu: EmulatedGpu) -> None:
        self._gpu = gpu

    def issuing(self, launches: Sequence[Launch], stream: Stream) -> Sequence[Launch]:
        return [each._replace(issue=functools.partial(self._issue, each)) for each in launches]

    def replaying(self, graph: Issue, stands_for: Callable[[], Iterable[Launch]]) -> Issue:
        return graph if self._gpu.count_only else functools.partial(self._replay, graph, stands_for)

    def _issue(self, record: Launch, stream: Stream) -> None:
        try:
            with self._gpu.thread_state(launch=record):
                record.issue(stream)
        finally:
            self._gpu.raise_reported_fault()  # before the product can take a library's status as a reason to fall back

    def _replay(self, graph: Issue, stands_for: Callable[[], Iterable[Launch]], stream: Stream) -> None:
        direct_launches: list[Command] = []
        launches = stands_for()
        with self._gpu.thread_state(dry_run=direct_launches):
            for record in launches:
                self._issue(record, stream)
        with self._gpu.thread_state(replay_stands_for=direct_launches):
            graph(stream)


def watch_arenas(gpu: EmulatedGpu) -> None:
    allocate, release = Arena._allocate, Arena._release

    def allocate_poisoned(arena: Arena, nbytes: int, budget: Budget | None = None) -> Block:
        block = allocate(arena, nbytes, budget)
        with gpu.lock:
            if allocation := gpu.memory.find(block.address):  # a test may run an arena over made-up addresses
                gpu.invalidate_own_captures()  # whether the arena had to ask the driver is a matter of luck
                gpu.memory.start_block(allocation, block.address, nbytes)
                gpu.poison(block.address, nbytes)
        return block

    def release_poisoned(arena: Arena, span: _Span) -> None:
        with gpu.lock:
            if allocation := gpu.memory.find(span.address):
                gpu.memory.end_block(allocation, span.address)
                gpu.poison(span.address, span.nbytes)
        release(arena, span)

    Arena._allocate, Arena._release = allocate_poisoned, release_poisoned
