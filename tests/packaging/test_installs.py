"""The package as users get it. It is installed without its dependencies, which this environment supplies."""

import importlib.metadata
import json
import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from packaging.version import Version

from tests.support import CPU, CUDA, parse_model

pytestmark = pytest.mark.slow

REPOSITORY = Path(__file__).resolve().parents[2]
SOURCE_FOLDERS = ["onnx_gpu", "providers", "kernels_cuda"]

WITHOUT_CUPY = "sys.modules['cupy'] = None"
WITH_A_GPU = """
import tests.emulator
if "CUDAExecutionProvider" not in onnx_gpu.get_available_providers():
    tests.emulator.install()
"""


def call(*command, **options):
    finished = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def pip(verb, *arguments):
    # A setuptools that can build wheels by itself saves a download, and works offline.
    versions = [Version(each.version) for each in importlib.metadata.distributions(name="setuptools")]
    offline = ["--no-build-isolation", "--no-index"] if versions and versions[0] >= Version("70.1") else []
    call(sys.executable, "-m", "pip", verb, "--no-deps", "--no-cache-dir", *offline, *arguments)


@pytest.fixture(scope="module", params=["wheel", "git URL"])
def installed(request, tmp_path_factory):
    """The folder that it is installed in. The source is a copy of the working tree, and is gone by then."""
    scratch = tmp_path_factory.mktemp("packaging")
    source, target = scratch / "source", scratch / "installed"
    for folder in SOURCE_FOLDERS:
        shutil.copytree(
            REPOSITORY / folder, source / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for file in "pyproject.toml", "README.md", ".gitignore":
        shutil.copy(REPOSITORY / file, source)
    if request.param == "wheel":
        pip("wheel", "--wheel-dir", scratch, source)
        (requirement,) = scratch.glob("*-py3-none-any.whl")
    else:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for step in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "test"]:
            call(*git, *step)
        requirement = f"git+{source.as_uri()}"
    pip("install", "--no-compile", "--target", target, requirement)
    shutil.rmtree(source)
    return target


def run_command(installed, folder, preparation):
    """The summary that the installed `onnx-gpu` prints for a small model."""
    onnx.save(parse_model("g (float[n] x) => (float[n] y) { y = Softmax(x) }"), folder / "model.onnx")
    (folder / "in.json").write_text("[3, 3, 3, 3]")
    (folder / "tests").symlink_to(REPOSITORY / "tests")
    script = "\n".join(
        [
            "import runpy, sys, onnx_gpu",
            f"assert onnx_gpu.__file__.startswith({str(installed)!r})",
            preparation,
            f"runpy.run_path({str(installed / 'bin' / 'onnx-gpu')!r}, run_name='__main__')",
        ]
    )
    # With -S no .pth file is read, so an editable install of the checkout cannot supply what the package lacks.
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(installed), *site.getsitepackages()])}
    arguments = ["run", "model.onnx", "--input", "in.json", "--json"]
    summary = json.loads(call(sys.executable, "-S", "-c", script, *arguments, cwd=folder, env=variables))
    assert summary["outputs"][0]["first"] == [0.25] * 4
    return summary


def test_it_runs_without_cupy(installed, tmp_path):
    summary = run_command(installed, tmp_path, WITHOUT_CUPY)
    assert summary["provider"] == CPU and "CuPy" in summary["unavailable_providers"][CUDA]


def test_it_runs_with_cupy(installed, tmp_path):
    pytest.importorskip("cupy")
    assert run_command(installed, tmp_path, WITH_A_GPU)["nodes"] == {CUDA: 1}


def test_only_onnx_gpu_is_installed_at_top_level(installed):
    assert {path.name for path in installed.iterdir() if path.suffix != ".dist-info"} == {"bin", "onnx_gpu"}


def test_every_source_and_data_file_is_installed(installed):
    def files(folder):
        found = (Path(parent, name) for parent, _, names in os.walk(folder, followlinks=True) for name in names)
        return {path.relative_to(folder) for path in found if path.suffix != ".pyc"}

    shipped = files(installed / "onnx_gpu")
    assert Path("kernels_cuda/gemm.cuh") in shipped
    assert shipped == files(REPOSITORY / "onnx_gpu")
