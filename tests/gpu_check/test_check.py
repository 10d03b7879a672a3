"""The check's own machinery, on tests that misbehave on purpose."""

import json
import sys
import textwrap

import numpy as np
import pytest

from benchmarks.processes import NotRun, python_module, run_limited
from tests.cuda.libraries.harness import DeviceCase
from tests.gpu_check import cuda_tests, library_probes
from tests.gpu_check.plugin import importance
from tests.gpu_check.probe import run_probe
from tests.gpu_check.verdict import format_record, is_success

AMPLE_S = 600


def run_planted(tmp_path, source, **limits):
    path = tmp_path / "test_planted.py"
    path.write_text("import os, time, pytest\npytestmark = pytest.mark.cuda\n" + textwrap.dedent(source))
    selection = [str(path), "-o", "markers=cuda", f"--rootdir={tmp_path}"]
    options = {"emulate": True, "workers": 1, "limit_s": AMPLE_S, "test_limit_s": AMPLE_S} | limits
    return cuda_tests.run_cuda_tests(selection, on_progress=lambda so_far: None, **options)[0]


@pytest.mark.slow
def test_the_tests_go_on_past_a_failure_a_crash_a_hang_and_a_broken_context(tmp_path):
    pytest.importorskip("xdist")
    source = """
        from onnx_gpu.device import driver
        from onnx_gpu.errors import EPFail

        def broken(stream): raise EPFail("illegal address")

        def test_fails(): assert 1 == 2
        def test_crashes(): os.abort()
        def test_hangs(): time.sleep(3600)
        def test_breaks_the_context():
            driver.wait_for_stream = broken
            broken(0)
        def test_last(): assert driver.wait_for_stream is not broken
    """
    tests = run_planted(tmp_path, source, test_limit_s=5)
    assert (tests["counts"], tests["not_reached"]) == ({"failed": 4, "emulated": 1}, 0)
    assert "illegal address" in tests["failures"]["test_planted.py::test_breaks_the_context"]
    assert "in test_fails" in tests["tracebacks"]["test_planted.py::test_fails"]


@pytest.mark.slow
def test_a_run_that_is_cut_off_keeps_its_results_and_counts_the_rest(tmp_path):
    source = """
        def test_first(): pass
        def test_cut_off(pytestconfig):
            while "test_first" not in open(pytestconfig.getoption("--check-journal")).read():
                time.sleep(0.05)
            os.killpg(0, 9)  # as the time limit does
        def test_never_reached(): pass
    """
    tests = run_planted(tmp_path, source)
    assert (tests["counts"], tests["not_reached"]) == ({"emulated": 1}, 2)
    assert "1 emulated, 2 not reached, of 3" in format_record({"probes": {}, "tests": tests})


def test_without_a_gpu_it_says_so(tmp_path):
    code, output = run_limited(
        python_module("tests.gpu_check"), AMPLE_S, {"OUT": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    )
    assert code == 1 and "There is no usable GPU" in output
    assert json.loads((tmp_path / "gpu-check.json").read_text())["probes"] == {}


@pytest.mark.parametrize(
    ("probe_status", "tests", "success"),
    [
        ("passed", {}, True),
        ("observed", {}, True),
        ("not run", {"cut_off": True, "exit_status": None}, True),
        ("timed out", {}, False),
        ("passed", {"counts": {"passed": 9, "failed": 1}, "cut_off": True}, False),
        ("passed", {"counts": {"passed": 9, "emulated": 1}}, False),
        ("passed", {"counts": {}, "cut_off": True}, False),
        ("passed", {"exit_status": 3}, False),
    ],
)
def test_the_verdict(probe_status, tests, success):
    tests = {"counts": {"passed": 9, "skipped": 1}, "cut_off": False, "exit_status": 0} | tests
    assert is_success({"emulated": False, "probes": {"p": {"status": probe_status}}, "tests": tests}) is success


def test_the_driver_and_libraries_are_tested_before_the_operators():
    ordered = ["tests/device/a.py", "tests/cuda/libraries/a.py", "tests/cuda/a.py", "tests/operators/a.py", "other"]
    assert [importance(test) for test in ordered] == sorted(set(map(importance, ordered)))


def test_the_emulator_passes_no_probe(emulator):
    assert run_probe("cublaslt_sums_16_bit_floats_in_float32", emulate=True)["status"] == "emulated"
    with pytest.raises(NotRun):
        run_probe("cuda_is_unusable_after_fork", emulate=True)


def spoil_outputs(monkeypatch, fault):
    read = DeviceCase.output
    monkeypatch.setattr(DeviceCase, "output", lambda case: fault(read(case).astype(np.float32)))


@pytest.mark.parametrize(
    ("probe", "fault"),
    [
        (library_probes.cublaslt_strict_float32_is_free_of_tf32, lambda output: output.astype(np.float16)),
        (library_probes.cublaslt_gelu_is_as_precise_as_float32, lambda output: np.maximum(output, 0)),
    ],
    ids=["ten bits of mantissa", "another activation"],
)
def test_a_probe_notices_its_fault(emulator, monkeypatch, probe, fault):
    spoil_outputs(monkeypatch, fault)
    with pytest.raises(AssertionError, match="TF32"):
        probe()


@pytest.mark.parametrize(("result", "finding"), [(0, "0 of 6 cases keep NaN"), (np.nan, "6 of 6 cases keep NaN")])
def test_what_a_fused_relu_makes_of_nan_is_reported_and_is_no_failure(emulator, monkeypatch, result, finding):
    spoil_outputs(monkeypatch, lambda output: np.full_like(output, result))
    outcome = run_probe("cublaslt_relu_passes_nan_on", emulate=False)
    assert (outcome["status"], outcome["detail"].splitlines()[0]) == ("observed", finding)


@pytest.mark.slow
def test_without_onnxruntime_the_device_tests_are_still_collected():
    script = "import sys, pytest; sys.modules['onnxruntime'] = None; sys.exit(pytest.main(['--co', 'tests/device']))"
    code, output = run_limited([sys.executable, "-c", script], AMPLE_S, {})
    assert code == pytest.ExitCode.OK, output


@pytest.mark.slow
def test_without_the_serve_extra_the_servers_tests_are_left_out():
    script = "import sys, pytest; sys.modules['starlette'] = None; sys.exit(pytest.main(['--co', 'tests/serve']))"
    code, output = run_limited([sys.executable, "-c", script], AMPLE_S, {})
    assert code == pytest.ExitCode.NO_TESTS_COLLECTED, output
