"""An ONNX inference runtime for NVIDIA GPUs, with onnxruntime's Python API. Only the names here are public."""

from onnx_gpu import capi, compat
from onnx_gpu._version import __version__
from onnx_gpu.device.arena import Arena, ArenaStats
from onnx_gpu.device.device import get_arena
from onnx_gpu.device.inventory import DeviceInfo, devices
from onnx_gpu.device.pinned import pinned_empty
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
    UnknownOptionWarning,
)
from onnx_gpu.errors import NotImplemented as NotImplemented  # not in __all__: `import *` would hide the built-in
from onnx_gpu.model.signature import ModelMetadata, NodeArg
from onnx_gpu.operators.randomness import set_seed
from onnx_gpu.session.environment import (
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_device,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
)
from onnx_gpu.session.inference_session import InferenceSession
from onnx_gpu.session.io_binding import IOBinding
from onnx_gpu.session.options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from onnx_gpu.session.ort_value import OrtDevice, OrtValue
from onnx_gpu.session.provider_selection import get_available_providers
from onnx_gpu.tools.build import build

__all__ = [
    "Arena",
    "ArenaStats",
    "DeviceInfo",
    "DeviceTensor",
    "EPFail",
    "Event",
    "ExecutionMode",
    "ExecutionOrder",
    "Fail",
    "FallbackWarning",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelMetadata",
    "NoSuchFile",
    "NodeArg",
    "OnnxGpuError",
    "OrtDevice",
    "OrtValue",
    "OutOfMemory",
    "RunOptions",
    "RuntimeException",
    "SessionOptions",
    "Stream",
    "UnknownOptionWarning",
    "__version__",
    "build",
    "capi",
    "compat",
    "devices",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_arena",
    "get_available_providers",
    "get_device",
    "pinned_empty",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]
