"""Device time, between CUDA events."""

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
def observed_by(observer: launch.Observer) -> Iterator[None]:
    launch.observers.append(observer)
    try:
        yield
    finally:
        launch.observers.remove(observer)


class LaunchTimer(launch.Observer):
    """Collects the name and time of each launch that a session without CUDA graphs makes.

    Launches that have the same label and buffers of the same sizes are taken to be alike.
    """

    def __init__(self, labels: Sequence[Hashable], effort: Effort) -> None:
        self._labels, self._effort = labels, effort
        self.timed: list[tuple[str, float]] = []

    def issuing(self, launches: Sequence[launch.Launch], stream: Stream) -> Sequence[launch.Launch]:
        def issue(positions: Iterable[int]) -> None:
            for position in positions:
                launches[position].issue(stream)

        labelled = zip(launches, self._labels[len(self.timed) : len(self.timed) + len(launches)], strict=True)
        likenesses = [(label, *((r.nbytes, r.read, r.written) for r in each.regions)) for each, label in labelled]
        times = _time_each(likenesses, issue, stream, self._effort)
        self.timed.extend((each.name, milliseconds) for each, milliseconds in zip(launches, times, strict=True))
        return launches  # repeating has spoilt the activations, so the run that follows is the one that counts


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
