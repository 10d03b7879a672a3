"""`import onnxruntime` gives onnx_gpu: after `compat.install()`, and under `onnx-gpu exec`."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

REPOSITORY = Path(__file__).resolve().parents[2]
CHECK = """
import importlib.metadata, onnx_gpu, onnxruntime, onnxruntime.backend
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
from onnxruntime.transformers.io_binding_helper import TypeHelper
assert InferenceSession is onnxruntime.InferenceSession is onnx_gpu.InferenceSession
assert InvalidArgument is onnx_gpu.InvalidArgument and onnxruntime.backend is onnx_gpu.backend
assert onnxruntime.capi.onnxruntime_pybind11_state.InvalidProtobuf is onnx_gpu.InvalidProtobuf
assert importlib.metadata.version("onnxruntime-gpu") == onnxruntime.__version__ > "1.16"
"""


def python(folder, script, *before, after=()):
    (folder / "script.py").write_text(script)
    command = [sys.executable, *before, "script.py", *after]
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY)}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)


def test_install_reaches_this_process_and_its_workers(tmp_path):
    script = f"""
import multiprocessing, sys
if __name__ == "__main__":
    sys.modules["onnxruntime"] = None
    import onnx_gpu.compat
    onnx_gpu.compat.install()
    onnx_gpu.compat.install()
    exec({CHECK!r})
    worker = multiprocessing.get_context("spawn").Process(target=exec, args=({CHECK!r}, {{}}))
    worker.start()
    worker.join()
    sys.exit(worker.exitcode)
"""
    finished = python(tmp_path, script, "-W", "error::RuntimeWarning")
    assert finished.returncode == 0, finished.stderr


def test_installing_too_late_warns_and_onnxruntimes_own_tools_still_import(tmp_path):
    pytest.importorskip("onnxruntime")
    script = (
        f"import onnxruntime, onnx_gpu\nonnx_gpu.compat.install()\n{CHECK}\nimport onnxruntime.tools.onnx_model_utils"
    )
    finished = python(tmp_path, script)
    assert finished.returncode == 0, finished.stderr
    assert "onnxruntime was imported before" in finished.stderr


def test_exec_passes_arguments_and_the_exit_status_and_reaches_children(tmp_path):
    script = f"""{CHECK}
import subprocess, sys
subprocess.run([sys.executable, "-c", {CHECK!r}], check=True)
print(__name__, sys.argv)
sys.exit(3)
"""
    finished = python(tmp_path, script, "-m", "onnx_gpu", "exec", after=["--help", "-x", "a b"])
    assert (finished.returncode, finished.stdout) == (3, "__main__ ['script.py', '--help', '-x', 'a b']\n"), (
        finished.stderr
    )


def test_exec_works_from_a_checkout_that_is_not_installed(tmp_path):
    (tmp_path / "script.py").write_text("import onnxruntime\nprint(onnxruntime.InferenceSession.__module__)")
    # Without the site module, no editable install is found, though the dependencies are.
    environment = os.environ | {"PYTHONPATH": sysconfig.get_path("purelib")}
    command = [sys.executable, "-S", "-m", "onnx_gpu", "exec", "-S", tmp_path / "script.py"]
    finished = subprocess.run(command, cwd=REPOSITORY, env=environment, capture_output=True, text=True, timeout=300)
    assert finished.stdout == "onnx_gpu.session.inference_session\n", finished.stderr


def test_exec_names_a_script_that_is_not_there(tmp_path):
    finished = python(tmp_path, "", "-m", "onnx_gpu", "exec", "none.py")
    assert finished.returncode == 1 and finished.stderr.startswith("error: there is no script 'none.py'")
