import itertools
import types

import numpy as np
import onnx
import pytest

from benchmarks.gpu import measurement
from benchmarks.gpu.measurement import Runner, measure
from benchmarks.gpu.rows import ROWS, select_rows
from benchmarks.processes import collect_outcome, python_module
from tests.support import parse_model, random_array

RIGHT = random_array((1000, 8))


@pytest.fixture
def clock(monkeypatch):
    """Stands still but for what the test adds to `now`."""
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(measurement, "time", clock)
    return clock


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
    assert measure(Runner(lambda: None, lambda: outputs), {"y": RIGHT}, 0.01, timed=True)["status"] == "wrong"


def test_the_time_is_the_median(clock):
    durations = itertools.cycle([0.001, 0.002, 0.030])

    def run():
        clock.now += next(durations)

    outcome = measure(Runner(run, lambda: [RIGHT * 1.001]), {"y": RIGHT}, 0.01, timed=True)
    assert [outcome[key] for key in ("p10_ms", "median_ms", "p90_ms")] == pytest.approx([1, 2, 30])


def test_outputs_that_go_wrong_while_timed_lose_their_time(clock):
    def run():
        clock.now += 0.01

    runner = Runner(run, lambda: [RIGHT if clock.now < 1 else -RIGHT])
    outcome = measure(runner, {"y": RIGHT}, 0.01, timed=True)
    assert outcome["status"] == "wrong" and "median_ms" not in outcome


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["onnx_gpu", "onnxruntime-cuda"])
@pytest.mark.parametrize(("sign", "status"), [(-1, "agrees"), (1, "wrong")])
def test_an_emulated_worker_compares_and_reports_no_time(tmp_path, runtime, sign, status):
    onnx.save(parse_model("g (float[1000, 8] x) => (float[1000, 8] y) { y = Neg(x) }"), tmp_path / "model.onnx")
    np.savez(tmp_path / "inputs.npz", x=RIGHT)
    np.savez(tmp_path / "expected.npz", y=sign * RIGHT)
    command = python_module("benchmarks.gpu.worker", "bert-tf32-b1", runtime, "--folder", tmp_path, "--emulate")
    outcome = collect_outcome(command, 600)
    assert outcome["status"] == status, outcome
    assert not [key for key in outcome if key.endswith(("_ms", "_s"))]


def test_rows_are_chosen_by_name_model_or_glob():
    assert select_rows([]) == list(ROWS.values())
    assert {row.model for row in select_rows(["bert"])} == {"bert"}
    assert [row.name for row in select_rows(["bert-fp16-b1", "bert-fp16-*"])] == ["bert-fp16-b1", "bert-fp16-b64"]
    with pytest.raises(ValueError, match="there is no row 'brt'"):
        select_rows(["brt"])
