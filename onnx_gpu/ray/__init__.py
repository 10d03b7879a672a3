"""Adapters for Ray Serve and Ray Data, which do all the scheduling. See docs/deployment.md."""

import importlib.util

if importlib.util.find_spec("ray") is None:
    raise ModuleNotFoundError("onnx_gpu.ray needs Ray: install onnx-gpu with its ray extra", name="ray")

from onnx_gpu.ray.predictor import Predictor
from onnx_gpu.ray.serving import build_application

__all__ = ["Predictor", "build_application"]
