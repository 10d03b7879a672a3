"""Operators that change the element type."""

import math

import ml_dtypes

from onnx_gpu.graph.types import numpy_dtype
from onnx_gpu.operators.casts import bit_cast_target, check_round_mode, is_float8
from onnx_gpu.providers.cuda.registry import operators
from onnx_gpu.providers.cuda.values import scalars
from onnx_gpu.providers.cuda.values.element_types import BOOL, FLOAT8E8M0, FLOAT32, FLOAT64, UINT8, UINT64, DType
from onnx_gpu.providers.cuda.values.scalars import Scalar, clamp, constant, reinterpret, select
from onnx_gpu.providers.cuda.values.tensor import Tensor
from onnx_gpu.providers.cuda.values.views import convert, elementwise, rounded

_FLOAT64_MANTISSA = (1 << 52) - 1
_E8M0_LARGEST = 2.0**127


@operators.register("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return _cast_tensor(x, numpy_dtype(to), saturate, round_mode)


@operators.register("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return _cast_tensor(x, like.dtype, saturate, round_mode)


@operators.register("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    target = bit_cast_target(x.dtype, to)
    if target == BOOL:  # which must hold 0 or 1
        return convert(elementwise(lambda value: reinterpret(value, x.dtype, UINT8), x, dtype=UINT8), BOOL)
    return elementwise(lambda value: reinterpret(value, x.dtype, target), x, dtype=target)


def _cast_tensor(x: Tensor, dtype: DType, saturate: int, round_mode: str) -> Tensor:
    if not is_float8(dtype):
        return convert(rounded(x), dtype)
    if dtype == FLOAT8E8M0:
        check_round_mode(round_mode)
        return elementwise(lambda value: _to_power_of_two(value, saturate, round_mode), rounded(x), dtype=dtype)
    return elementwise(lambda value: to_small_float(value, dtype, saturate), rounded(x), dtype=dtype)


def to_small_float(value: Scalar, dtype: DType, saturate: int) -> Scalar:
    """Types of fewer than 8 bits have nothing to overflow to, so they saturate in any case."""
    if saturate and is_float8(dtype):
        largest = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
        value = clamp(value if value.dtype == FLOAT64 else scalars.cast(value, FLOAT32), -largest, largest)
    return scalars.cast(value, dtype)


def _to_power_of_two(value: Scalar, saturate: int, round_mode: str) -> Scalar:
    """In float64, where none of the results is subnormal, a carry out of the mantissa doubles the number."""
    magnitude = abs(scalars.cast(value, FLOAT64))
    increment = {"up": _FLOAT64_MANTISSA, "nearest": (_FLOAT64_MANTISSA + 1) // 2, "down": 0}[round_mode]
    within_range = clamp(magnitude, 1 / _E8M0_LARGEST, _E8M0_LARGEST)
    bits = (reinterpret(within_range, FLOAT64, UINT64) + increment) & ~constant(_FLOAT64_MANTISSA, UINT64)
    has_code = scalars.equal(magnitude, magnitude if saturate else within_range)
    return select(has_code, scalars.cast(reinterpret(bits, UINT64, FLOAT64), FLOAT32), math.nan)
