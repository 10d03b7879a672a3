"""The error function and what is built on it. In float32, scipy's would take most of a transformer's time."""

import math
from collections.abc import Callable, Iterable, Sequence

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


def _as_operands(numbers: Iterable[float]) -> list[Array]:
    """A ufunc takes as long to convert a Python number as to compute thousands of elements."""
    return [np.array(number, np.float32) for number in numbers]


_ERF_OPERANDS, _GELU_OPERANDS = _as_operands(_ERF_POLYNOMIAL), _as_operands(_GELU_POLYNOMIAL)
_ZERO, _ONE, _ERF_LIMIT, _GELU_LIMIT = _as_operands([0, 1, _ERF_FITTED_SQUARE, 2 * _ERF_FITTED_SQUARE])

# Each function below may put its result in `spare`, which is None or else `x` itself.


def erf(x: Array, spare: Array | None = None) -> Array:
    if x.dtype != np.float32:
        import scipy.special  # here, since it takes longer to import than the rest of the provider

        return np.asarray(scipy.special.erf(x.astype(np.float64)))
    return _in_blocks(_erf_block, x, spare)


def gelu(x: Array, spare: Array | None = None) -> Array:
    if x.dtype != np.float32:
        import scipy.special

        return np.asarray(x * scipy.special.ndtr(x))
    return _in_blocks(_gelu_block, x, spare)


def tanh_gelu(x: Array, spare: Array | None = None) -> Array:
    return _in_blocks(_tanh_gelu_block, x, spare)


def sigmoid(x: Array, spare: Array | None = None) -> Array:
    return _in_blocks(_sigmoid_block, x, spare)


def _in_blocks(compute: Callable[[Array, Array], None], x: Array, spare: Array | None) -> Array:
    """These take many passes over their data, so each block is finished while it is in the cache."""
    if x.ndim and x.size <= CACHED_ELEMENTS:
        result = np.empty_like(x) if spare is None else spare
        compute(x, result)
        return result
    flat = x.ravel()
    result = np.empty_like(flat) if spare is None else flat
    for block in blocks(flat.size, CACHED_ELEMENTS):
        compute(flat[block], result[block])
    return result.reshape(x.shape)


def _erf_block(x: Array, out: Array) -> None:
    np.tanh(_odd_polynomial(x, _ERF_OPERANDS, _ERF_LIMIT), out)


def _gelu_block(x: Array, out: Array) -> None:
    _divide_by_one_plus_exp(x, _odd_polynomial(x, _GELU_OPERANDS, _GELU_LIMIT), out)


def _tanh_gelu_block(x: Array, out: Array) -> None:
    _divide_by_one_plus_exp(x, _odd_polynomial(x, _TANH_GELU_POLYNOMIAL), out)


def _sigmoid_block(x: Array, out: Array) -> None:
    _divide_by_one_plus_exp(_ONE, np.negative(x, out), out)


def _divide_by_one_plus_exp(numerator: Array, exponent: Array, out: Array) -> None:
    """It writes over `exponent`."""
    np.exp(exponent, exponent)
    exponent += _ONE
    np.divide(numerator, exponent, out)


def _odd_polynomial(x: Array, coefficients: Sequence[Array | float], largest_square: Array | None = None) -> Array:
    square = np.square(x)
    if largest_square is not None:
        square.clip(_ZERO, largest_square, out=square)
    result: Array = square * coefficients[0]
    for coefficient in coefficients[1:-1]:
        result += coefficient
        result *= square
    result += coefficients[-1]
    result *= x
    return result
