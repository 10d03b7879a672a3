"""Converting to and from linearly quantised tensors."""

import functools
from typing import Any

import ml_dtypes
import numpy as np

from onnx_gpu.operators.inputs import shapes_of
from onnx_gpu.operators.quantization import (
    Granularity,
    QuantizationAttributes,
    check_output_dtype,
    division_dtype,
    granularity,
)
from onnx_gpu.operators.shapes import aligned_at_axis
from onnx_gpu.providers.cpu.arrays import Array, is_integer, widened
from onnx_gpu.providers.cpu.conversion import convert
from onnx_gpu.providers.cpu.registry import operators


@operators.register("QuantizeLinear")
def quantize_linear(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    version: int,
    output_dtypes: tuple[np.dtype[Any]],
    how: QuantizationAttributes,
) -> Array:
    (dtype,) = output_dtypes
    check_output_dtype(how.output_dtype, dtype)
    grain = granularity(shapes_of(x, scale, zero_point), how)
    working = division_dtype(scale.dtype, how.precision, version)
    divisor = _spread(widened(convert(scale, working)), x, grain)
    quotient = widened(np.asarray(widened(convert(x, working)) / divisor, working))
    shift = 0 if zero_point is None else _spread(zero_point.astype(np.float32), x, grain)
    if is_integer(dtype):
        return round_to_codes(quotient, shift, dtype)
    # Adding a zero would lose the sign of -0.
    return convert(np.where(shift == 0, quotient, quotient + shift), dtype, saturate=bool(how.saturate))


def round_to_codes(values: Array, zero_point: Array | int, dtype: np.dtype[Any]) -> Array:
    """Ties go to even before the zero point is added. NaN becomes the lowest code."""
    low, high = _code_range(dtype)
    codes = np.asarray(np.rint(values) + zero_point)
    codes.clip(low, high, out=codes)
    if np.isnan(codes.max(initial=low)):  # cheaper than `fmax`, which is not vectorised
        np.nan_to_num(codes, copy=False, nan=low)
    return codes.astype(dtype)


@functools.cache
def _code_range(dtype: np.dtype[Any]) -> tuple[int, int]:
    limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    return limits.min, limits.max


@operators.register("DequantizeLinear")
def dequantize_linear(x: Array, scale: Array, zero_point: Array | None = None, *, how: QuantizationAttributes) -> Array:
    grain = granularity(shapes_of(x, scale, zero_point), how)
    exact = np.int64 if x.dtype == np.int32 else np.float32
    centered: Array = x.astype(exact)
    if zero_point is not None:
        centered -= _spread(zero_point.astype(exact), x, grain)
    return np.asarray(centered.astype(np.float32, copy=False) * _spread(scale.astype(np.float32), x, grain))


def _spread(parameter: Array, x: Array, grain: Granularity) -> Array:
    if grain.axis is None:
        return parameter.reshape(())
    if grain.block_size:
        return parameter.take(np.arange(x.shape[grain.axis]) // grain.block_size, grain.axis)
    return parameter.reshape(aligned_at_axis(parameter.shape, x.ndim, grain.axis))


@operators.register("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Array) -> tuple[Array, Array, Array]:
    low, high = x.min(initial=0), x.max(initial=0)
    scale = np.asarray((high - low) / 255 if high != low else 1, np.float32)
    zero_point = round_to_codes(-low / scale, 0, np.dtype(np.uint8))
    return round_to_codes(x / scale, int(zero_point), zero_point.dtype), scale, zero_point
