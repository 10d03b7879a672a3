"""Listens to the product for what a driver is never told: each launch's regions, and where the arena's blocks lie.

Every hook calls the code that it wraps.
"""

from collections.abc import Callable, Sequence

from onnx_gpu.device.arena import Arena, Block, Budget, _Span
from onnx_gpu.device.stream import Stream
from onnx_gpu.providers.cuda import launch
from tests.emulator.gpu import EmulatedGpu
from tests.emulator.streams import Command


def watch_launches(gpu: EmulatedGpu) -> None:
    issue_all, replay = launch.issue_all, launch.Graph.replay

    def issue_with_regions(launches: Sequence[launch.Launch], stream: Stream) -> None:
        for record in launches:
            try:
                with gpu.thread_state(launch=record):
                    issue_all((record,), stream)
            finally:
                gpu.raise_reported_fault()  # before the product can take a library's status as a reason to fall back

    def replay_checked(graph: launch.Graph, stream: Stream, stands_for: Callable[[], Sequence[launch.Launch]]) -> None:
        direct_launches: list[Command] | None = None
        if not gpu.count_only:
            launches, direct_launches = stands_for(), []
            with gpu.thread_state(dry_run=direct_launches):
                issue_with_regions(launches, stream)
        with gpu.thread_state(replay_stands_for=direct_launches):
            replay(graph, stream, stands_for)

    launch.issue_all, launch.Graph.replay = issue_with_regions, replay_checked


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
