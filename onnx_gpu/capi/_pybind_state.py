"""onnxruntime's other name for `onnxruntime_pybind11_state`."""

from onnx_gpu.capi.onnxruntime_pybind11_state import *  # noqa: F403
