"""onnx_gpu under onnxruntime's name. It is on the path only after `onnx_gpu.compat.install()` or `onnx-gpu exec`."""

import importlib
import sys

from onnx_gpu import *  # noqa: F403
from onnx_gpu import capi as capi
from onnx_gpu.compat import _real_package_folders

__version__ = "1.32.0"  # the release whose behaviour we follow, since programs compare it with onnxruntime's numbers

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


def get_version_string() -> str:
    return __version__
