"""Tensors whose elements are positions in another."""

from onnx_gpu.operators.sizes import Size
from onnx_gpu.providers.cuda.values.element_types import INT32, INT64, DType, highest


def position_type(count: Size) -> DType:
    """A type that counts to `count`, and whose highest value is no position."""
    return INT32 if count < highest(INT32) else INT64
