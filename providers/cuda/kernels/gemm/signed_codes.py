"""Unsigned codes as signed ones. They and their zero points are lowered by 128, which leaves the differences alone."""

from onnx_gpu.providers.cuda.values.element_types import INT32, UINT8, DType
from onnx_gpu.providers.cuda.values.recipes import Derived
from onnx_gpu.providers.cuda.values.scalars import Scalar, cast
from onnx_gpu.providers.cuda.values.tensor import Tensor
from onnx_gpu.providers.cuda.values.weights import is_all

UNSIGNED_OFFSET = 128


def is_centered(zero_points: Tensor) -> bool:
    """Whether they are known to be 0 once they are lowered."""
    return is_all(zero_points, UNSIGNED_OFFSET if zero_points.dtype == UINT8 else 0)


def lowered(code: Scalar, dtype: DType) -> Scalar:
    return cast(code, INT32) - UNSIGNED_OFFSET if dtype == UINT8 else cast(code, INT32)


def signed_recipe(codes: Derived, dtype: DType) -> Derived:
    return Derived("less_128", (codes,)) if dtype == UINT8 else codes
