import dataclasses
import json
import subprocess
import sys

import pytest

from onnx_gpu.cli.doctor import command as doctor_command
from onnx_gpu.cli.doctor.diagnosis import diagnose
from onnx_gpu.cli.doctor.families import families
from onnx_gpu.cli.doctor.installation import Installation, Library
from onnx_gpu.cli.doctor.self_test import check_family
from onnx_gpu.providers.cuda.libraries import calls
from onnx_gpu.providers.cuda.libraries.problems import LibraryRefusal
from tests.cli.faults import drop_fused_activations

FAMILIES = {family.name: family for family in families()}
CUDA_12 = {"cupy-cuda12x": "14.3.0", "nvidia-cublas-cu12": "12.9.1", "nvidia-cudnn-cu12": "9.19.0"}
WHEELS_13 = {"nvidia-cublas": "13.1.0.3", "nvidia-cuda-nvrtc": "13.0.88", "nvidia-cudnn-cu13": "9.19.0"}
NO_CUPY = {"cupy_cuda": None, "libraries": {}, "packages": {}, "why_cuda_is_unusable": "CuPy is not installed"}


def libraries(cuda):
    return {name: Library("1.0", cuda, "lib.so") for name in ("NVRTC", "cuBLASLt", "cuDNN")}


HEALTHY = Installation(None, "13.0", "12.9", None, None, [], CUDA_12, libraries(12))


@pytest.mark.parametrize(
    ("changes", "text", "fix"),
    [
        ({"driver_cuda": None}, "No NVIDIA driver", "release 525"),
        ({"driver_cuda": "11.8"}, "only CUDA 11.8", "Update the driver"),
        (NO_CUPY, "CuPy is not installed", "pip install 'onnx-gpu[cuda13]'"),
        (NO_CUPY | {"driver_cuda": "12.4", "packages": WHEELS_13}, "CuPy is not installed", "[cuda12]"),
        (
            {"driver_cuda": "12.4", "cupy_cuda": "13.0", "packages": {"cupy-cuda13x": "14"}},
            "CuPy is built for CUDA 13",
            "pip uninstall -y cupy-cuda13x && pip install 'onnx-gpu[cuda12]'",
        ),
        (
            {"packages": {"cupy-cuda12x": "14"} | WHEELS_13, "libraries": libraries(13)},
            "NVRTC is built for CUDA 13, and CuPy for CUDA 12",
            "pip uninstall -y cupy-cuda12x && pip install 'onnx-gpu[cuda13]'",
        ),
        (
            {"packages": CUDA_12 | {"cupy-cuda13x": "14"}},
            "both installed",
            "pip uninstall -y cupy-cuda12x cupy-cuda13x",
        ),
        ({"libraries": {"cuDNN": Library(error="missing")}}, "convolutions run on a slower kernel", "[cuda12]"),
        ({"why_cuda_is_unusable": "no GPU", "visible_devices": ""}, "CUDA_VISIBLE_DEVICES is ''", ""),
    ],
)
def test_each_problem_has_its_fix(changes, text, fix):
    first = diagnose(dataclasses.replace(HEALTHY, **changes))[0]
    assert first.severity == "problem" and text in first.text and fix in (first.fix or "")


def test_mixed_wheels_are_only_noted_while_the_right_libraries_load():
    assert diagnose(HEALTHY) == []
    cudnn, mixed = diagnose(dataclasses.replace(HEALTHY, packages=CUDA_12 | WHEELS_13))
    assert cudnn.severity == mixed.severity == "note"
    assert "install the same files" in cudnn.text and "nvidia-cublas, nvidia-cuda-nvrtc" in mixed.text


@pytest.mark.slow
def test_it_works_without_cupy():
    program = "import sys; sys.modules['cupy'] = None; from onnx_gpu.cli.main import main; main()"
    finished = subprocess.run([sys.executable, "-c", program, "doctor"], capture_output=True, text=True)
    assert (finished.returncode, finished.stderr) == (1, "")
    assert "Problem: CuPy is not installed." in finished.stdout
    assert "pip install 'onnx-gpu[cuda" in finished.stdout and "the kernels were not tested" in finished.stdout


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_each_model_reaches_its_kernel_and_passes(name):
    outcome = check_family(FAMILIES[name], 0)
    assert outcome.status == "passed", outcome.detail


@pytest.mark.cuda
def test_a_wrong_answer_fails_the_self_test(command, monkeypatch):
    monkeypatch.setattr(doctor_command, "families", lambda: [FAMILIES["map"], FAMILIES["GEMM"]])
    drop_fused_activations(monkeypatch)
    finished = command("doctor", "--json")
    report = json.loads(finished.out)
    assert (finished.status, report["healthy"]) == (1, False) and report["gpus"]
    assert [outcome["status"] for outcome in report["self_test"]] == ["passed", "failed"]
    assert "there is no GPU 99" in command("doctor", "--device", "99").err


@pytest.mark.cuda
def test_a_right_answer_from_a_fallback_is_no_pass(monkeypatch):
    def refuse(problem, device):
        raise LibraryRefusal("not today")

    monkeypatch.setattr(calls, "set_up_gemm", refuse)
    outcome = check_family(FAMILIES["GEMM"], 0)
    assert outcome.status == "fell back" and "not today" in outcome.detail
