"""Converts between element types by the rules of Cast."""

import math
from typing import Any

import ml_dtypes
import numpy as np

from onnx_gpu.operators.casts import check_round_mode, is_float8
from onnx_gpu.operators.inputs import listed
from onnx_gpu.providers.cpu.arrays import Array, is_integer

_E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)
_E8M0_BIAS, _E8M0_LARGEST_CODE, _E8M0_NAN_CODE = 127, 254, 255


def convert(x: Array, dtype: np.dtype[Any], *, saturate: bool = True, round_mode: str = "up") -> Array:
    """`saturate` concerns only the float8 types, and `round_mode` only float8e8m0."""
    if x.dtype == dtype and (_is_native(dtype) or not is_float8(dtype)):  # the second test is slow
        return x
    if x.dtype.kind == "O":
        x = _parsed(x, dtype)
    elif not _is_native(x.dtype):
        x = x.astype(np.int8 if is_integer(x.dtype) else np.float32)
    if dtype.kind == "O":
        return _written(x)
    if is_integer(dtype):
        return saturated(x, dtype) if x.dtype.kind == "f" else _wrapped(x, dtype)
    if _is_native(dtype):
        return x.astype(dtype)
    if dtype == _E8M0:
        return _to_power_of_two(x, saturate, round_mode)
    x = _to_float32_rounding_to_odd(x)
    if saturate and is_float8(dtype):
        largest = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
        x = np.clip(x, -largest, largest)
    return np.asarray(x).astype(dtype)


def saturated(x: Array, dtype: np.dtype[Any]) -> Array:
    """Floats as integers: toward zero, limited to the type's range, and with 0 for NaN."""
    limits = _integer_limits(dtype)
    lowest, highest = int(limits.min), int(limits.max)
    x = x.astype(np.float32) if x.dtype.itemsize < 4 else x
    too_high = x >= float(highest + 1)  # a power of two, so exact, which `highest` may not be
    fitting = np.where(too_high | np.isnan(x), 0, np.maximum(x, lowest))
    result: Array = fitting.astype(dtype if _is_native(dtype) else np.int8)
    result[too_high] = highest
    return result.astype(dtype, copy=False)


def _integer_limits(dtype: np.dtype[Any]) -> Any:
    return ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]


def _is_native(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__module__ == "numpy"


def _wrapped(x: Array, dtype: np.dtype[Any]) -> Array:
    if _is_native(dtype):
        return x.astype(dtype)
    return np.asarray(x.astype(np.uint8) & (2 ** _integer_limits(dtype).bits - 1)).view(dtype)


def _to_float32_rounding_to_odd(x: Array) -> Array:
    """ml_dtypes converts by way of float32. An odd last bit keeps a value that is only near a tie off the tie."""
    narrow: Array = x.astype(np.float32)
    if x.dtype == np.float32 or x.dtype.itemsize < 4:
        return narrow
    exact = x.astype(np.float64)
    bits = narrow.view(np.uint32)
    bits -= np.abs(narrow) > np.abs(exact)
    bits |= narrow != exact
    return narrow


def _to_power_of_two(x: Array, saturate: bool, round_mode: str) -> Array:
    magnitude = np.abs(x.astype(np.float64))
    fraction, exponent = np.frexp(magnitude)  # the fraction is in [0.5, 1)
    rounds_up = {"up": fraction > 0.5, "nearest": fraction >= 0.75, "down": False}
    check_round_mode(round_mode)
    code = exponent - 1 + rounds_up[round_mode] + _E8M0_BIAS
    code = np.where(magnitude < 2.0**-_E8M0_BIAS, 0 if saturate else _E8M0_NAN_CODE, code)
    code = np.where(magnitude > 2.0**_E8M0_BIAS, _E8M0_LARGEST_CODE if saturate else _E8M0_NAN_CODE, code)
    codes: Array = np.where(np.isnan(magnitude), _E8M0_NAN_CODE, code).astype(np.uint8)
    return np.asarray(codes.view(_E8M0))


def _parsed(texts: Array, dtype: np.dtype[Any]) -> Array:
    if is_integer(dtype):
        return np.array([_parse_integer(text) % 2**64 for text in texts.flat], np.uint64).reshape(texts.shape)
    return np.array([_parse_float(text) for text in texts.flat], np.float64).reshape(texts.shape)


def _parse_integer(text: str) -> int:
    try:
        return int(text)  # not through float, which holds only 53 bits
    except ValueError:
        return int(_parse_float(text))


def _parse_float(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a number") from None


def _written(x: Array) -> Array:
    texts = [_float_text(value) if x.dtype.kind == "f" else str(int(value)) for value in listed(x)]
    return np.array(texts, object).reshape(x.shape)


def _float_text(value: float) -> str:
    if math.isnan(value):
        return "NaN"
    return f"{value:.8g}" if math.isfinite(value) else "INF" if value > 0 else "-INF"
