"""Elementwise operators whose inputs broadcast together."""

import functools
from collections.abc import Callable

import numpy as np

from onnx_gpu.operators import shapes
from onnx_gpu.providers.cpu.arrays import Array, widened
from onnx_gpu.providers.cpu.conversion import saturated
from onnx_gpu.providers.cpu.registry import Kernel, fresh, operators, specializes, widens

_Binary = Callable[[Array, Array], Array]


def broadcasting(function: Callable[..., Array], *inputs: Array) -> Array:
    """Call `function`, and report shapes that do not broadcast in the words that every provider uses."""
    try:
        return function(*inputs)
    except ValueError:
        shapes.broadcast_shapes(*(each.shape for each in inputs))
        raise


def divide(a: Array, b: Array) -> Array:
    """Integers divide toward zero, and by zero give 0."""
    return np.asarray((a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b)


def _power(base: Array, exponent: Array) -> Array:
    if base.dtype.kind == "i":
        if exponent.dtype.kind == "f":
            return saturated(np.asarray(np.power(base, exponent, dtype=np.float64)), base.dtype)
        return _integer_power(base, exponent)
    if exponent.size == 1 and exponent.ndim <= base.ndim and (whole := exponent.item()) in (2, 3):  # norms and GELU
        return np.asarray(base * base if whole == 2 else base * base * base)
    return np.asarray(np.power(base, exponent), base.dtype)


def _integer_power(base: Array, exponent: Array) -> Array:
    """In uint64, which wraps as the narrower and the signed types do. A negative power truncates to 0, or is of ±1."""
    powers = np.power(base.astype(np.uint64), exponent.astype(np.uint64)).astype(base.dtype)
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, powers)


_ARITHMETIC: dict[str, np.ufunc] = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}

_EXACT: dict[str, _Binary] = {
    "And": np.logical_and,
    "Or": np.logical_or,
    "Xor": np.logical_xor,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
}

_VARIADIC: dict[str, _Binary] = {"Max": np.maximum, "Min": np.minimum, "Sum": np.add}


def _of_two(function: _Binary) -> Callable[..., Array]:
    def operator(a: Array, b: Array, *, axis: int | None = None) -> Array:
        if axis is not None:
            b = b.reshape(shapes.aligned_at_axis(b.shape, a.ndim, axis))
        return broadcasting(function, a, b)

    return operator


def _arithmetic(ufunc: np.ufunc) -> Callable[..., Kernel]:
    def operator(a: Array, b: Array, *, axis: int | None = None, spare: tuple[int, ...]) -> Kernel:
        function: _Binary = divide if ufunc is np.divide and a.dtype.kind in "iu" else ufunc
        if axis is not None:
            return functools.partial(_of_two(function), axis=axis)
        shape = shapes.broadcast_shapes(a.shape, b.shape)
        if function is ufunc and 0 in spare and a.shape == shape:
            return lambda a, b: ufunc(a, b, a)
        if function is ufunc and 1 in spare and b.shape == shape:
            return lambda a, b: ufunc(a, b, b)
        return function

    return operator


def _of_many(function: _Binary) -> Callable[..., Array]:
    return lambda *inputs: broadcasting(lambda *each: functools.reduce(function, each), *inputs)


operators.register("Pow")(widens(fresh(_of_two(_power))))
for _op_type, _ufunc in _ARITHMETIC.items():
    operators.register(_op_type)(widens(specializes(fresh(_arithmetic(_ufunc)))))
for _op_type, _function in _EXACT.items():
    operators.register(_op_type)(fresh(_of_two(_function)))
for _op_type, _function in _VARIADIC.items():
    operators.register(_op_type)(widens(_of_many(_function)))


@operators.register("Mean")
@widens
def mean(*inputs: Array) -> Array:
    return _of_many(np.add)(*inputs) / len(inputs)


@operators.register("Mod")
def mod(a: Array, b: Array, *, fmod: int) -> Array:
    if fmod not in (0, 1):
        raise ValueError(f"fmod must be 0 or 1, not {fmod}")
    return broadcasting(np.fmod if fmod else np.mod, widened(a), widened(b))


@operators.register("BitShift")
def bit_shift(x: Array, y: Array, *, direction: str) -> Array:
    """numpy shifts every bit out for a negative or too large amount, as ONNX asks."""
    if direction not in ("LEFT", "RIGHT"):
        raise ValueError(f"direction must be LEFT or RIGHT, not {direction!r}")
    return broadcasting(np.left_shift if direction == "LEFT" else np.right_shift, x, y)


@operators.register("Where")
@widens
@fresh
def where(condition: Array, x: Array, y: Array) -> Array:
    return broadcasting(np.where, condition, x, y)
