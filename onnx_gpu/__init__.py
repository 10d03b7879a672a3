"""An ONNX inference runtime for NVIDIA GPUs, with onnxruntime's Python API. Only the names here are public."""

from onnx_gpu._version import __version__
from onnx_gpu.device.arena import Arena, ArenaStats
from onnx_gpu.device.device import get_arena
from onnx_gpu.device.stream import Event, Stream
from onnx_gpu.device.tensor import DeviceTensor
from onnx_gpu.errors import (
    EPFail,
    Fail,
    FallbackWarning,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    NoSuchFile,
    OnnxGpuError,
    OutOfMemory,
    RuntimeException,
)
from onnx_gpu.errors import NotImplemented as NotImplemented  # not in __all__: `import *` would hide the built-in
from onnx_gpu.model.signature import NodeArg
from onnx_gpu.operators.seeds import set_seed
from onnx_gpu.options import ExecutionMode, GraphOptimizationLevel, RunOptions, SessionOptions
from onnx_gpu.provider import get_available_providers
from onnx_gpu.session import InferenceSession

__all__ = [
    "Arena",
    "ArenaStats",
    "DeviceTensor",
    "EPFail",
    "Event",
    "ExecutionMode",
    "Fail",
    "FallbackWarning",
    "GraphOptimizationLevel",
    "InferenceSession",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "NoSuchFile",
    "NodeArg",
    "OnnxGpuError",
    "OutOfMemory",
    "RunOptions",
    "RuntimeException",
    "SessionOptions",
    "Stream",
    "__version__",
    "get_arena",
    "get_available_providers",
    "set_seed",
]
