"""onnx_gpu under onnxruntime's name. It is on the path only after `onnx_gpu.compat.install()` or `onnx-gpu exec`."""

import importlib
import importlib.util
import sys
from pathlib import Path

# A child process may be another Python, or start in another folder than the checkout that its parent ran from.
if "onnx_gpu" not in sys.modules and importlib.util.find_spec("onnx_gpu") is None:
    _spec = importlib.util.spec_from_file_location("onnx_gpu", Path(__file__).parents[3] / "__init__.py")
    assert _spec is not None and _spec.loader is not None
    sys.modules["onnx_gpu"] = importlib.util.module_from_spec(_spec)
    try:
        _spec.loader.exec_module(sys.modules["onnx_gpu"])
    except ImportError as error:
        del sys.modules["onnx_gpu"]
        raise ImportError(f"onnx_gpu stands in for onnxruntime here, so install it in {sys.prefix}: {error}") from error

from onnx_gpu import *  # noqa: F403
from onnx_gpu import capi as capi
from onnx_gpu.compat import _real_package_folders

__version__ = "1.32.0"  # the release whose behaviour we follow, since programs compare it with onnxruntime's numbers
package_name = "onnxruntime-gpu"

_SHARED_MODULES = (
    "backend",
    "capi",
    "capi._pybind_state",
    "capi.onnxruntime_inference_collection",
    "capi.onnxruntime_pybind11_state",
)

for _name in _SHARED_MODULES:
    sys.modules[f"{__name__}.{_name}"] = importlib.import_module(f"onnx_gpu.{_name}")
backend = sys.modules[f"{__name__}.backend"]
__path__ += _real_package_folders()  # noqa: F405


def get_build_info() -> str:
    return f"onnx_gpu {sys.modules['onnx_gpu'].__version__}, standing in for onnxruntime"


def get_version_string() -> str:
    return __version__
