import json
import sys
from pathlib import Path

import pytest

from tests.support import CPU, CUDA

MODEL = "g (float[n, 4] x) => (float[n, 4] y) { y = Softmax(x) }"
ROOT = Path(__file__).parents[2]


@pytest.fixture
def at_worker_start(tmp_path, monkeypatch):
    def install(code):
        (tmp_path / "sitecustomize.py").write_text(code)
        monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{ROOT}")

    return install


@pytest.mark.slow
def test_both_runtimes_are_measured_in_processes_of_their_own(command, no_gpu, at_worker_start):
    at_worker_start(
        "import atexit, sys\n"
        "atexit.register(lambda: print(sorted({'onnx_gpu', 'onnxruntime'} & set(sys.modules)), file=sys.stderr))"
    )
    report = json.loads(command("bench", "model.onnx", "--json", "--runs", "7", "--concurrency", "3", model=MODEL).out)
    assert [each["runtime"] for each in report["results"]] == ["onnx_gpu", "onnxruntime"]
    for each in report["results"]:
        assert (each["provider"], each["runs"], each["messages"][-1]) == (CPU, 7, str([each["runtime"]]))
        latencies = [each["latency_ms"][key] for key in ("min", "p50", "p90", "p99", "max")]
        assert latencies == sorted(latencies) and latencies[0] > 0
        assert each["memory"]["host_peak_bytes"] > 0 and each["memory"]["gpu_bytes"] is None


@pytest.mark.slow
def test_onnxruntime_on_the_cpu_is_not_passed_off_as_cuda(command, emulator, at_worker_start):
    at_worker_start("import tests.emulator; tests.emulator.install()")
    printed = command("bench", "model.onnx", "--runs", "2", "--option", "precision=fp16", model=MODEL).out
    assert ["provider", CUDA, CPU] in map(str.split, printed.splitlines()) and "peak in the arena" in printed
    assert "onnxruntime ran on the CPU" in printed and "onnxruntime ran without precision=fp16" in printed


@pytest.mark.slow
def test_without_onnxruntime_it_says_so(command, no_gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    finished = command("bench", "model.onnx", "--seconds", "0.01", model=MODEL)
    assert finished.status == 0 and "latency p99" in finished.out and "onnxruntime is not installed" in finished.out


def test_a_failed_run_gets_a_message(command, no_gpu):
    finished = command("bench", "model.onnx", model="g (float[n] x, float[2, 3] m) => (y) { y = MatMul(x, m) }")
    assert finished.status == 1 and "(MatMul)" in finished.err and "The inputs were random" in finished.err


def test_a_worker_that_dies_gets_a_message(command, no_gpu, at_worker_start):
    at_worker_start("import os; os.write(2, b'last words'); os._exit(3)")
    finished = command("bench", "model.onnx", "--shape", "x=100000x4", model=MODEL)
    assert finished.status == 1 and "exit status 3" in finished.err and "last words" in finished.err
