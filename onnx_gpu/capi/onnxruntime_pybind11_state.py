"""Where onnxruntime keeps its exceptions and options."""

from onnx_gpu.errors import (
    EPFail,
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    NoSuchFile,
    NotImplemented,
    OnnxGpuError,
    RuntimeException,
)
from onnx_gpu.model.signature import ModelMetadata, NodeArg
from onnx_gpu.operators.randomness import set_seed
from onnx_gpu.session.environment import get_all_providers, get_device, set_default_logger_severity
from onnx_gpu.session.options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from onnx_gpu.session.ort_value import OrtDevice, OrtValue
from onnx_gpu.session.provider_selection import get_available_providers

__all__ = [
    "EPFail",
    "EngineError",
    "ExecutionMode",
    "ExecutionOrder",
    "Fail",
    "GraphOptimizationLevel",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelLoaded",
    "ModelMetadata",
    "NoModel",
    "NoSuchFile",
    "NodeArg",
    "NotImplemented",
    "OrtDevice",
    "OrtValue",
    "RunOptions",
    "RuntimeException",
    "SessionOptions",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
    "set_seed",
]


class NoModel(OnnxGpuError):
    """Never raised. Some programs list it among the exceptions that they catch."""


class EngineError(OnnxGpuError):
    """Never raised, like `NoModel`."""


class ModelLoaded(OnnxGpuError):
    """Never raised, like `NoModel`."""
