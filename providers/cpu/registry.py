"""The CPU provider's operators. Importing `ops` fills the registry."""

from onnx_gpu.operators.registry import Registry

operators = Registry()
