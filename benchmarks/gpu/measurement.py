"""Checks one runtime's outputs, and only then times it. Every runtime goes through this same loop."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.processes import Outcome

AGREES, WRONG = "agrees", "wrong"

_RUNS_BEFORE_CHECK = 4  # by then every runtime replays its graph, so the path that is checked is the one that is timed
_WARM_UP_S = 0.5  # for the GPU's clocks to rise
_TIMING_S = 2.0
_FEWEST_RUNS = 30


@dataclass(frozen=True)
class Runner:
    """A runtime with the model loaded and the inputs on the device."""

    run_and_wait: Callable[[], None]
    read_outputs: Callable[[], Sequence[NDArray[Any]]]  # of the latest run
    describe: Callable[[], dict[str, Any]] = field(default=dict)


def measure(runner: Runner, expected: Mapping[str, NDArray[Any]], tolerance: float, *, timed: bool) -> Outcome:
    for _ in range(_RUNS_BEFORE_CHECK):
        runner.run_and_wait()
    outcome = compare(runner.read_outputs(), expected, tolerance)
    if timed and outcome["status"] == AGREES:
        _time_runs(runner, _WARM_UP_S)
        durations = _time_runs(runner, _TIMING_S)
        outcome = compare(runner.read_outputs(), expected, tolerance)  # a replay can go wrong after many good ones
        if outcome["status"] == AGREES:
            low, median, high = np.percentile(durations, [10, 50, 90]) * 1000
            outcome |= {"median_ms": median, "p10_ms": low, "p90_ms": high, "runs": len(durations)}
    return runner.describe() | outcome


def compare(outputs: Sequence[NDArray[Any]], expected: Mapping[str, NDArray[Any]], tolerance: float) -> Outcome:
    if len(outputs) != len(expected):
        return {"status": WRONG, "detail": f"{len(outputs)} outputs instead of {len(expected)}"}
    worst = 0.0
    for output, (name, wanted) in zip(outputs, expected.items(), strict=True):
        if output.shape != wanted.shape:
            return {"status": WRONG, "detail": f"{name} has shape {output.shape} instead of {wanted.shape}"}
        error = _relative_error(output, wanted)
        if not error <= tolerance:  # written so that NaN fails
            return {"status": WRONG, "detail": f"{name} has a relative error of {error:.2g}, over {tolerance:g}"}
        worst = max(worst, error)
    return {"status": AGREES, "relative_error": worst}


def _relative_error(output: NDArray[Any], wanted: NDArray[Any]) -> float:
    """That of the worst item in the batch, which a large batch would otherwise hide."""
    got, want = (array.astype(np.float64).reshape(len(array), -1) for array in (output, wanted))
    with np.errstate(all="ignore"):
        return float(np.max(np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)))


def _time_runs(runner: Runner, seconds: float) -> list[float]:
    durations: list[float] = []
    end = time.perf_counter() + seconds
    while len(durations) < _FEWEST_RUNS or time.perf_counter() < end:
        start = time.perf_counter()
        runner.run_and_wait()
        durations.append(time.perf_counter() - start)
    return durations
