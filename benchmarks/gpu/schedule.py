"""Runs a row's steps one after another, each in a process of its own and alone on the GPU."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from benchmarks.gpu.runtimes import OURS
from benchmarks.gpu.worker import EXPORT, EXPORTED
from benchmarks.processes import Outcome, collect_outcome


def run_row(
    command_for: Callable[..., Sequence[str]], runtime_limits_s: Mapping[str, float], row_limit_s: float
) -> Iterator[tuple[str, Outcome]]:
    """Each step's outcome as it comes. `command_for` takes the worker's arguments that follow the row's name."""
    deadline = time.monotonic() + row_limit_s
    export = collect_outcome(command_for(EXPORT), row_limit_s)
    yield EXPORT, export
    if export["status"] != EXPORTED:
        return
    our_median = None
    for runtime, limit_s in runtime_limits_s.items():
        command = command_for(runtime, "--folder", export["folder"])
        outcome = collect_outcome(command, min(limit_s, deadline - time.monotonic()))
        if runtime == OURS:
            our_median = outcome.get("median_ms")
        if our_median and "median_ms" in outcome:
            outcome["times_onnx_gpu"] = outcome["median_ms"] / our_median
        yield runtime, outcome
