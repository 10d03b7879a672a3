"""The error function and what is built on it. In float32, scipy's would take most of a transformer's time."""

import math
from collections.abc import Callable

import numpy as np

from onnx_gpu.providers.cpu.arrays import CACHED_ELEMENTS, Array, blocks

# erf(x) = tanh(x * P(x * x)), and this is P from its highest power down: a weighted minimax fit on [0, 4], beyond which
# erf is 1 in float32. Its relative error is under 3e-7 for erf, and under 6e-4 for 1 - erf, which is GELU's tail.
_ERF_POLYNOMIAL = (
    -4.18361206e-09,
    2.64257297e-07,
    -6.83659298e-06,
    9.20560477e-05,
    -6.25876755e-04,
    -1.90807115e-04,
    1.02771035e-01,
    1.12837888,
)
_ERF_FITTED_SQUARE = 16.0

# (1 + tanh(u)) / 2 is 1 / (1 + exp(-2u)), which does not cancel for negative u. These give -2u from x, not x / sqrt(2).
_GELU_POLYNOMIAL = tuple(-math.sqrt(2) * each / 2**power for power, each in enumerate(_ERF_POLYNOMIAL[::-1]))[::-1]
_TANH_GELU_POLYNOMIAL = (-math.sqrt(8 / math.pi) * 0.044715, -math.sqrt(8 / math.pi))


def erf(x: Array) -> Array:
    if x.dtype != np.float32:
        import scipy.special  # here, since it takes longer to import than the rest of the provider

        return np.asarray(scipy.special.erf(x.astype(np.float64)))
    return _in_blocks(_erf_block, x)


def gelu(x: Array) -> Array:
    if x.dtype != np.float32:
        import scipy.special

        return np.asarray(x * scipy.special.ndtr(x))
    return _in_blocks(_gelu_block, x)


def tanh_gelu(x: Array) -> Array:
    return _in_blocks(_tanh_gelu_block, x)


def sigmoid(x: Array) -> Array:
    return _in_blocks(_sigmoid_block, x)


def _in_blocks(compute: Callable[[Array, Array], None], x: Array) -> Array:
    """These take many passes over their data, so each block is finished while it is in the cache."""
    flat = x.ravel()
    result = np.empty_like(flat)
    for block in blocks(flat.size, CACHED_ELEMENTS):
        compute(flat[block], result[block])
    return result.reshape(x.shape)


def _erf_block(x: Array, out: Array) -> None:
    _odd_polynomial(x, _ERF_POLYNOMIAL, _ERF_FITTED_SQUARE, out)
    np.tanh(out, out=out)


def _gelu_block(x: Array, out: Array) -> None:
    _odd_polynomial(x, _GELU_POLYNOMIAL, 2 * _ERF_FITTED_SQUARE, out)
    _divide_by_one_plus_exp(x, out)


def _tanh_gelu_block(x: Array, out: Array) -> None:
    _odd_polynomial(x, _TANH_GELU_POLYNOMIAL, math.inf, out)
    _divide_by_one_plus_exp(x, out)


def _sigmoid_block(x: Array, out: Array) -> None:
    np.negative(x, out=out)
    _divide_by_one_plus_exp(1, out)


def _divide_by_one_plus_exp(numerator: Array | int, out: Array) -> None:
    np.exp(out, out=out)
    out += 1
    np.divide(numerator, out, out=out)


def _odd_polynomial(x: Array, coefficients: tuple[float, ...], largest_square: float, out: Array) -> None:
    square = x * x
    np.clip(square, 0, largest_square, out=square)
    np.multiply(square, coefficients[0], out=out)
    for coefficient in coefficients[1:-1]:
        out += coefficient
        out *= square
    out += coefficients[-1]
    out *= x
