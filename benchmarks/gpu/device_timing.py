"""Device time, between CUDA events. It has to reach into onnx_gpu's internals."""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from benchmarks.gpu.measurement import Effort
from onnx_gpu import DeviceTensor, Stream
from onnx_gpu.device import driver
from onnx_gpu.providers.cuda import launch


def time_copy(target: DeviceTensor, source: DeviceTensor, effort: Effort) -> float:
    """In milliseconds, as every time here."""
    stream = Stream()
    copy = functools.partial(driver.copy_within_device, target.ptr, source.ptr, source.nbytes, stream.ptr)
    _warm_up(copy, stream, effort)
    return _time_repeated(copy, effort.fewest_calls, stream, effort)


@contextlib.contextmanager
def timing_launches(labels: Sequence[Hashable], effort: Effort) -> Iterator[list[tuple[str, float]]]:
    """Collects the name and time of each launch that a session without CUDA graphs makes meanwhile.

    Launches that have the same label and buffers of the same sizes are taken to be alike.
    """
    issue_all = launch.issue_all
    timed: list[tuple[str, float]] = []

    def time_and_issue(launches: Iterable[launch.Launch], stream: Stream) -> None:
        records = list(launches)

        def issue(positions: Iterable[int]) -> None:
            issue_all([records[position] for position in positions], stream)

        labelled = zip(records, labels[len(timed) : len(timed) + len(records)], strict=True)
        likenesses = [(label, *((r.nbytes, r.read, r.written) for r in each.regions)) for each, label in labelled]
        times = _time_each(likenesses, issue, stream, effort)
        timed.extend((each.name, milliseconds) for each, milliseconds in zip(records, times, strict=True))
        issue_all(records, stream)  # repeating has spoilt the activations, so this run is the one that counts

    launch.issue_all = time_and_issue
    try:
        yield timed
    finally:
        launch.issue_all = issue_all


def _time_each(
    likenesses: Sequence[Hashable], issue: Callable[[Iterable[int]], None], stream: Stream, effort: Effort
) -> list[float]:
    """Like launches, such as one of each layer, take turns and share their mean.

    Repeated alone, each would find its weights in the L2 cache, as it never does in a large model.
    """
    _warm_up(functools.partial(issue, range(len(likenesses))), stream, effort)
    groups: dict[Hashable, list[int]] = {}
    for position, likeness in enumerate(likenesses):
        groups.setdefault(likeness, []).append(position)
    times = {}
    for likeness, positions in groups.items():
        issue(range(positions[0]))  # so that real values are read, since power and clocks depend on them
        turns = -(-effort.fewest_calls // len(positions))
        times[likeness] = _time_repeated(functools.partial(issue, positions), turns, stream, effort) / len(positions)
    return [times[likeness] for likeness in likenesses]


def _warm_up(issue: Callable[[], None], stream: Stream, effort: Effort) -> None:
    """At least once, since a library may allocate at first use, which a capture forbids."""
    end = time.perf_counter() + effort.warm_up_s
    while True:
        issue()
        stream.synchronize()
        if time.perf_counter() >= end:
            return


def _time_repeated(issue: Callable[[], None], repeats: int, stream: Stream, effort: Effort) -> float:
    """The repeats are captured, since Python issues a small kernel more slowly than the GPU runs it."""

    def issue_repeats() -> None:
        for _ in range(repeats):
            issue()

    graph = driver.capture_graph(stream.ptr, issue_repeats)
    samples = []
    try:
        for _ in range(effort.device_samples):
            driver.launch_graph(graph, stream.ptr)  # keeps the GPU busy while the host queues the timed one
            start = stream.record(timing=True)
            driver.launch_graph(graph, stream.ptr)
            samples.append(start.elapsed_ms(stream.record(timing=True)))
    finally:
        driver.destroy_graph(graph)
    return statistics.median(samples) / repeats
