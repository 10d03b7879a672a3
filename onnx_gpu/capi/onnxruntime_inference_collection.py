"""Where onnxruntime keeps its sessions and values."""

from onnx_gpu.session.inference_session import InferenceSession
from onnx_gpu.session.io_binding import IOBinding
from onnx_gpu.session.ort_value import OrtDevice, OrtValue

__all__ = ["IOBinding", "InferenceSession", "OrtDevice", "OrtValue"]
