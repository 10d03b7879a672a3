"""Operators that change the element type."""

import math
from collections.abc import Sequence

import ml_dtypes

from onnx_gpu.operators.casts import bit_cast_target, check_round_mode, is_float8
from onnx_gpu.providers.cuda.kernels.gemm.problem import Gemm
from onnx_gpu.providers.cuda.registry import operators
from onnx_gpu.providers.cuda.values import scalars
from onnx_gpu.providers.cuda.values.dequantized import converted_weight
from onnx_gpu.providers.cuda.values.element_types import (
    BFLOAT16,
    BOOL,
    FLOAT8E8M0,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    UINT8,
    UINT64,
    DType,
)
from onnx_gpu.providers.cuda.values.memory import View, dense_strides
from onnx_gpu.providers.cuda.values.recipes import Derived
from onnx_gpu.providers.cuda.values.scalars import Read, Scalar, clamp, constant, reinterpret, select
from onnx_gpu.providers.cuda.values.tensor import Tensor, element_count, lazy_ancestry, lazy_sources
from onnx_gpu.providers.cuda.values.views import convert, elementwise, rounded
from onnx_gpu.providers.cuda.values.weights import derived_weight

_FLOAT64_MANTISSA = (1 << 52) - 1
_E8M0_LARGEST = 2.0**127

LARGE_WEIGHT = 1 << 14  # elements; a cast of this many to 16 bits is done once, as they are uploaded


@operators.register("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    target = bit_cast_target(x.dtype, to)
    if target == BOOL:  # which must hold 0 or 1
        return convert(elementwise(lambda value: reinterpret(value, x.dtype, UINT8), x, dtype=UINT8), BOOL)
    return elementwise(lambda value: reinterpret(value, x.dtype, target), x, dtype=target)


@operators.register("Cast")
@operators.register("CastLike")
def cast(x: Tensor, *like: Tensor, saturate: int = 1, round_mode: str = "up", output_dtypes: Sequence[DType]) -> Tensor:
    (dtype,) = output_dtypes
    if x.dtype == FLOAT32 and dtype in (FLOAT16, BFLOAT16):
        if weights := converted_weight(x, dtype):
            return weights
        if _is_large_weight(x):
            return _converted_at_upload(x, dtype)
    if not is_float8(dtype):
        return convert(x if _may_be_scores(x) else rounded(x), dtype)
    if dtype == FLOAT8E8M0:
        check_round_mode(round_mode)
        return elementwise(lambda value: _to_power_of_two(value, saturate, round_mode), rounded(x), dtype=dtype)
    return elementwise(lambda value: to_small_float(value, dtype, saturate), rounded(x), dtype=dtype)


def _may_be_scores(x: Tensor) -> bool:
    """Whether it is a lazy GEMM of two activations. Attention would keep that in float32, where it fits."""
    if any(each.formula and not isinstance(each.formula.body, Read) for each in lazy_ancestry(x)):
        return False
    source, *others = lazy_sources(x)
    if others or source.view or source.dtype != x.dtype or not isinstance(source.call, Gemm):
        return False
    return not all(each.view and each.view.buffer.kind == "weight" for each in lazy_sources(source.call.right))


def _is_large_weight(x: Tensor) -> bool:
    """Whether it is the whole of a constant, which plans share."""
    if x.view is None or not x.view.buffer.is_shared or x.view != View(x.view.buffer, dense_strides(x.shape)):
        return False
    size = element_count(x)
    return isinstance(size, int) and size == x.view.buffer.size and size >= LARGE_WEIGHT


def _converted_at_upload(weight: Tensor, dtype: DType) -> Tensor:
    """The formula stays beside the view, for the host to look up single elements."""
    assert weight.view is not None and weight.view.buffer.recipe is not None
    result, recipe = convert(weight, dtype), Derived("cast", (weight.view.buffer.recipe,), (dtype,))
    result.view = derived_weight(list(map(int, weight.shape)), dtype, recipe).view
    return result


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
