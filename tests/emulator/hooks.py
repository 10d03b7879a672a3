"""Listens to the product for what a driver is never told: each launch's regions, and where the arena's blocks lie."""

import functools
from collections.abc import Callable, Iterable, Sequence

from onnx_gpu.device.arena import Allocator, Block, Budget, _Span
from onnx_gpu.device.stream import Stream, StreamId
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
    allocate, release = Allocator.allocate, Allocator._release
    leases: dict[int, object] = {}  # by address

    def poison_if_held(address: int, nbytes: int, lease: object) -> None:
        if leases.get(address) is lease:  # a run may fail before it marks the block, which can then go back at once
            gpu.poison(address, nbytes)

    def allocate_poisoned(
        arena: Allocator, nbytes: int, budget: Budget | None = None, stream_id: StreamId | None = None
    ) -> Block:
        block = allocate(arena, nbytes, budget, stream_id)
        with gpu.lock:
            if allocation := gpu.memory.find(block.address):  # a test may run an arena over made-up addresses
                gpu.invalidate_own_captures()  # whether the arena had to ask the driver is a matter of luck
                if stream_id and block.last_uses:  # recycled, so it is its new owner's only in the stream's order
                    lease = leases.setdefault(block.address, object())
                    gpu.find_stream(stream_id.ptr).add(functools.partial(poison_if_held, block.address, nbytes, lease))
                else:
                    gpu.memory.start_block(allocation, block.address, nbytes)
                    gpu.poison(block.address, nbytes)
        return block

    def release_poisoned(arena: Allocator, span: _Span) -> None:
        with gpu.lock:
            leases.pop(span.address, None)
            if allocation := gpu.memory.find(span.address):
                gpu.memory.end_block(allocation, span.address)
                gpu.poison(span.address, span.nbytes)
        release(arena, span)

    Allocator.allocate, Allocator._release = allocate_poisoned, release_poisoned
