"""The CPU benchmark's verdicts and checks. Nothing here depends on how long anything takes."""

import numpy as np
import onnx
import pytest

from benchmarks.cpu.targets import Row, format_rows
from benchmarks.cpu.worker import BASELINE, MEASURED, OURS, measure
from benchmarks.processes import NotRun
from tests.support import node_model
from tests.support import random_array as rand


def outcome(run_ms, unneeded=()):
    return {"status": MEASURED, "run_ms": run_ms, "import_ms": 1, "unneeded_modules": unneeded}


def test_the_table_tells_met_from_missed_and_from_not_measured():
    table = format_rows(
        {
            Row("minilm", 0): {OURS: [outcome(4)], BASELINE: [outcome(2)]},
            Row("minilm", 1): {OURS: [outcome(9), outcome(3)], BASELINE: [outcome(2), outcome(4)]},
            Row("silero", 1): {OURS: [outcome(7, ["scipy"])], BASELINE: [outcome(2)]},
            Row("magika", 0): {OURS: [{"status": "failed", "detail": "wrong"}], BASELINE: [outcome(2)]},
        }
    )
    assert [" ".join(line.split()) for line in table.splitlines()[1:]] == [
        "minilm default run, ms 4 2 2.00 2 met",
        "minilm 1 run, ms 3 2 1.50 1.5 met",
        "silero 1 run, ms 7 2 3.50 3 missed",
        "magika default onnx_gpu failed: wrong",
        "start-up import, ms 1 1 1.00",
        "start-up unneeded imports scipy none missed",
    ]


def test_only_outputs_that_match_the_baselines_are_timed(tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.setenv("ONNX_GPU_TEST_MODELS", str(tmp_path))
    expected, folder = tmp_path / "expected.npz", tmp_path / "silero"
    with pytest.raises(NotRun, match="make test-models"):
        measure(OURS, "silero", 1, expected, seconds=0)

    folder.mkdir()
    onnx.save(node_model("Sin", [rand((3,))])[0], folder / "model.onnx")
    for number in 0, 1:
        np.savez(folder / f"inputs_{number}.npz", in0=rand((3,), seed=number))
    assert [measure(runtime, "silero", 1, expected, seconds=0)["status"] for runtime in (BASELINE, OURS)] == [
        MEASURED
    ] * 2

    np.savez(folder / "inputs_1.npz", in0=rand((3,), seed=2))
    with pytest.raises(ValueError, match="output 1 is not within"):
        measure(OURS, "silero", 1, expected, seconds=0)
