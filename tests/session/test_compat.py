"""`import onnxruntime` gives onnx_gpu: after `compat.install()`, and under `onnx-gpu exec`."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support import parse_model

pytestmark = pytest.mark.slow

REPOSITORY = Path(__file__).resolve().parents[2]
PRODUCT = parse_model(
    "g (float[1, 32] x) => (float[1, 8] y) { p = MatMul (x, w)  y = Add (p, b) }",
    w=np.ones((32, 8), np.float32),
    b=np.ones(8, np.float32),
)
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


def under_exec(folder, script):
    pytest.importorskip("onnxruntime")
    onnx.save(PRODUCT, folder / "model.onnx")
    finished = python(folder, script, "-m", "onnx_gpu", "exec")
    assert finished.returncode == 0, finished.stderr


def test_a_package_that_loads_the_c_library_finds_it(tmp_path):
    script = f"""
import ctypes, glob, importlib.resources, importlib.util, os
def load(folder):
    ctypes.CDLL(glob.glob(os.path.join(folder, "capi", "libonnxruntime.so*"))[0]).OrtGetApiBase
load(importlib.util.find_spec("onnxruntime").submodule_search_locations[0])
{CHECK}
load(importlib.util.find_spec("onnxruntime").submodule_search_locations[0])
load(os.path.dirname(onnxruntime.__file__))
load(importlib.resources.files("onnxruntime"))
"""
    under_exec(tmp_path, script)


def test_the_backends_classes_are_where_onnxruntime_has_them(tmp_path):
    script = """
import numpy, onnx_gpu, onnxruntime.backend.backend as inner
from onnxruntime.backend.backend import OnnxRuntimeBackend
from onnxruntime.backend.backend_rep import OnnxRuntimeBackendRep
assert type(inner.prepare("model.onnx")) is type(OnnxRuntimeBackend.prepare("model.onnx")) is OnnxRuntimeBackendRep
prepared = OnnxRuntimeBackendRep(onnx_gpu.InferenceSession("model.onnx"))
assert prepared.run(numpy.ones((1, 32), "f"))[0].max() == 33
"""
    under_exec(tmp_path, script)


def test_the_four_bit_quantiser_works_and_its_result_runs_on_onnx_gpu(tmp_path):
    script = f"""
import numpy as np, onnx
from onnxruntime.capi.build_and_package_info import package_name
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
{CHECK}
quantizer = MatMulNBitsQuantizer(onnx.load("model.onnx"), block_size=16, is_symmetric=True)
quantizer.process()
assert "MatMulNBits" in [node.op_type for node in quantizer.model.model.graph.node]
session = InferenceSession(quantizer.model.model, providers=["CPUExecutionProvider"])
(y,) = session.run(None, dict(x=np.ones((1, 32), "f")))
assert np.allclose(y, 33), y
"""
    under_exec(tmp_path, script)


def test_tools_that_write_with_onnxruntimes_optimiser_get_it(tmp_path):
    script = """
import pathlib, runpy, sys, onnx, onnxruntime
from onnxruntime.tools.onnx_model_utils import optimize_model
optimize_model(*map(pathlib.Path, ["model.onnx", "fused.onnx"]), onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED)
assert [node.op_type for node in onnx.load("fused.onnx").graph.node] == ["Gemm"]
sys.argv[1:] = ["model.onnx"]
runpy.run_module("onnxruntime.tools.convert_onnx_models_to_ort", run_name="__main__")
"""
    under_exec(tmp_path, script)
    assert (tmp_path / "model.ort").read_bytes()[4:8] == b"ORTM"


def test_exec_runs_the_sitecustomize_that_it_hides(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("theirs = True")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    command = [sys.executable, "-m", "onnx_gpu", "exec", "-c", "import sys; sys.modules['sitecustomize'].theirs"]
    subprocess.run(command, cwd=REPOSITORY, env=environment, check=True, timeout=300)


def test_a_child_that_cannot_import_onnx_gpu_gets_onnxruntime_and_a_warning(tmp_path):
    script = """
import sys, warnings
sys.modules["onnx_ir"] = None
with warnings.catch_warnings(record=True) as warned:
    import onnxruntime
assert "uses onnxruntime itself" in str(warned[0].message)
assert onnxruntime.InferenceSession("model.onnx").__module__.startswith("onnxruntime.")
"""
    under_exec(tmp_path, script)


def test_exec_names_a_script_that_is_not_there(tmp_path):
    finished = python(tmp_path, "", "-m", "onnx_gpu", "exec", "none.py")
    assert finished.returncode == 1 and finished.stderr.startswith("error: there is no script 'none.py'")
