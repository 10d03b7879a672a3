import itertools
import types

import numpy as np
import pytest

from benchmarks.gpu import measurement
from benchmarks.gpu.measurement import FULL_EFFORT, Runner, measure, without_times
from tests.support import random_array

RIGHT = random_array((1000, 8))


@pytest.fixture
def clock(monkeypatch):
    """Stands still but for what the test adds to `now`."""
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(measurement, "time", clock)
    return clock


def measure_calls(run, read, calls=1, warm_up_calls=1):
    return measure(Runner(run, read), [{"y": RIGHT}] * calls, warm_up_calls, 0.01, FULL_EFFORT)


def with_first_item(values):
    return np.concatenate([values[None], RIGHT[1:]])


@pytest.mark.parametrize(
    "outputs",
    [
        pytest.param([RIGHT * 1.02], id="scaled"),
        pytest.param([with_first_item(RIGHT[0] * 1.1)], id="one item of a large batch"),
        pytest.param([with_first_item(RIGHT[0] * np.nan)], id="NaN"),
        pytest.param([RIGHT[:, None]], id="a shape that broadcasts"),
        pytest.param([], id="missing"),
    ],
)
def test_wrong_outputs_are_never_timed(outputs, clock):
    clock.perf_counter = pytest.fail
    assert measure_calls(lambda call: None, lambda: outputs)["status"] == "wrong"


def test_the_time_is_the_median(clock):
    durations = itertools.cycle([0.001, 0.002, 0.030])

    def run(call):
        clock.now += next(durations)

    outcome = measure_calls(run, lambda: [RIGHT * 1.001])
    assert [outcome[key] for key in ("p10_ms", "median_ms", "p90_ms", "call_ms")] == pytest.approx([1, 2, 30, 2])


def test_outputs_that_go_wrong_while_timed_lose_their_time(clock):
    def run(call):
        clock.now += 0.01

    outcome = measure_calls(run, lambda: [RIGHT if clock.now < 1 else -RIGHT])
    assert outcome["status"] == "wrong" and "median_ms" not in outcome


def test_mixed_lengths_count_by_their_mean(clock):
    def run(call):
        clock.now += [0.001, 0.001, 0.010][call]

    assert measure_calls(run, lambda: [RIGHT], calls=3, warm_up_calls=3)["call_ms"] == pytest.approx(4)


def test_new_lengths_are_timed_once_each_after_the_last_warm_up_call(clock):
    made = []

    def run(call):
        made.append(call)
        clock.now += [0.1, 0.1, 0.001, 0.010, 0.001][call]

    def read():
        clock.now += 1
        return [RIGHT]

    outcome = measure_calls(run, read, calls=5, warm_up_calls=2)
    assert made == [0, 1] * made.count(0) + [2, 3, 4]
    assert [outcome[key] for key in ("call_ms", "slowest_ms", "timed_calls")] == pytest.approx([4, 10, 3])


@pytest.mark.parametrize("wrong_call", range(4))
def test_every_call_is_checked(clock, wrong_call):
    made = []

    def run(call):
        made.append(call)
        clock.now += 0.1

    outcome = measure_calls(run, lambda: [-RIGHT if made[-1] == wrong_call else RIGHT], calls=4, warm_up_calls=2)
    assert outcome["status"] == "wrong" and "call_ms" not in outcome


def test_times_are_dropped_at_every_depth():
    outcome = {"call_ms": 1.0, "launches": [{"bytes": 8, "device_ms": 1.0}], "bytes_per_s": 1.0}
    assert without_times(outcome) == {"launches": [{"bytes": 8}]}
