"""Custom operators and third-party providers. `docs/extending.md` is the manual, and only the names here are public."""

from onnx_gpu.extension._operators import CudaKernel, register_operator
from onnx_gpu.extension._providers import ExecutionProvider

__all__ = ["CudaKernel", "ExecutionProvider", "register_operator"]
