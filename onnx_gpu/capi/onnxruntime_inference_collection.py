"""Where onnxruntime keeps its sessions and values."""

from onnx_gpu.io_binding import IOBinding
from onnx_gpu.ort_value import OrtDevice, OrtValue
from onnx_gpu.session import InferenceSession

__all__ = ["IOBinding", "InferenceSession", "OrtDevice", "OrtValue"]
