"""Operators that change the element type."""

from onnx_gpu.graph.types import numpy_dtype
from onnx_gpu.providers.cuda.registry import operators
from onnx_gpu.providers.cuda.values.tensor import Tensor
from onnx_gpu.providers.cuda.values.views import convert, rounded


@operators.register("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """`saturate` and `round_mode` concern only the float8 types."""
    return convert(rounded(x), numpy_dtype(to))


@operators.register("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return convert(rounded(x), like.dtype)
