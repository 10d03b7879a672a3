"""Floats that the host knows in each run, but that differ between runs: a fed threshold, or a ratio of two sizes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from onnx_gpu.operators.sizes import Size
from onnx_gpu.providers.cuda.sizes.dim import Dim, Guards
from onnx_gpu.providers.cuda.sizes.polynomial import example_of
from onnx_gpu.providers.cuda.values.contraction import rounded_product
from onnx_gpu.providers.cuda.values.element_types import FLOAT16, FLOAT32, FLOAT64, INT64, DType
from onnx_gpu.providers.cuda.values.float_sizes import size_of, with_sizes
from onnx_gpu.providers.cuda.values.scalars import (
    Convert,
    IndexValue,
    Scalar,
    apply,
    as_scalar,
    cast,
    equal,
    reinterpret,
    value_of,
)

# The floats whose bits can be a size, each with the integer type of those bits.
BITS_OF: dict[DType, DType] = {each: np.dtype(f"i{each.itemsize}") for each in (FLOAT16, FLOAT32, FLOAT64)}

_LARGEST_SIZE = 2.0**62


def _arithmetic(compute: Callable[[Scalar, Scalar], Scalar]) -> Callable[[HostFloat, Any], HostFloat]:
    return lambda self, other: HostFloat(compute(scalar_of(self, FLOAT64), scalar_of(other, FLOAT64)), self.guards)


def _comparison(compare: Callable[[Scalar, Scalar], Scalar]) -> Callable[[HostFloat, Any], bool]:
    def method(self: HostFloat, other: Any) -> bool:
        if not isinstance(other, HostFloat | Dim | float | int):
            return NotImplemented  # type: ignore[no-any-return]
        return bool(size_of(cast(compare(scalar_of(self, FLOAT64), scalar_of(other, FLOAT64)), INT64), self.guards))

    return method


class HostFloat:
    """What a `Dim` is to an `int`, for a `float`: comparing it records a guard, and `float()` pins it.

    Its arithmetic is Python's, in float64. `math.floor` and `math.ceil` give a size, and pin nothing.
    """

    def __init__(self, formula: Scalar, guards: Guards) -> None:
        self.formula, self.guards = formula, guards

    __add__ = __radd__ = _arithmetic(lambda own, other: own + other)
    __mul__ = __rmul__ = _arithmetic(rounded_product)
    __sub__ = _arithmetic(lambda own, other: own - other)
    __rsub__ = _arithmetic(lambda own, other: other - own)
    __rtruediv__ = _arithmetic(lambda own, other: other / own)
    _divided = _arithmetic(lambda own, other: own / other)

    __eq__ = _comparison(equal)
    __lt__, __le__ = _comparison(Scalar.__lt__), _comparison(Scalar.__le__)
    __gt__, __ge__ = _comparison(Scalar.__gt__), _comparison(Scalar.__ge__)
    __hash__ = None  # type: ignore[assignment]

    def __truediv__(self, divisor: Any) -> HostFloat:
        if isinstance(divisor, float | int) and divisor == 0:
            raise ZeroDivisionError("float division by zero")
        return self._divided(divisor)

    def __floor__(self) -> Size:
        return self._rounded("floor") if -_LARGEST_SIZE < self < _LARGEST_SIZE else math.floor(float(self))

    def __ceil__(self) -> Size:
        return self._rounded("ceil") if -_LARGEST_SIZE < self < _LARGEST_SIZE else math.ceil(float(self))

    def _rounded(self, primitive: str) -> Size:
        return size_of(cast(apply(primitive, self.formula), INT64), self.guards)

    def is_integer(self) -> bool:
        return self == HostFloat(apply("floor", self.formula), self.guards)

    def as_size(self) -> Size | None:
        """The size that it holds exactly, if it was only cast from one."""
        node = self.formula
        if not (isinstance(node, Convert) and isinstance(source := node.operands[0], IndexValue)):
            return None
        size = self.guards.wrap(source.indices[0])
        return size if node.target in BITS_OF and abs(size) <= 2 << np.finfo(node.target).nmant else None

    def __bool__(self) -> bool:
        return self != 0

    def __float__(self) -> float:
        return float(with_sizes(self.formula, lambda size: int(self.guards.wrap(size))).value)

    def __repr__(self) -> str:
        """Its value in this run, for error messages."""
        return repr(float(with_sizes(self.formula, example_of).value))


def as_float(number: Any, dtype: DTypeLike = FLOAT64) -> Any:
    """`float(number)`, rounded to `dtype`, with nothing pinned."""
    if isinstance(number, Dim | HostFloat):
        return HostFloat(scalar_of(number, np.dtype(dtype)), number.guards)
    return float(np.array(number).astype(dtype))


def scalar_of(number: Any, dtype: DType) -> Scalar:
    """For a kernel, which computes a `HostFloat` anew from the run's sizes."""
    if isinstance(number, Dim):
        return cast(value_of(number), dtype)
    return cast(number.formula, dtype) if isinstance(number, HostFloat) else as_scalar(number, dtype)


def bits_of(number: HostFloat | float, dtype: DType) -> Size:
    if not isinstance(number, HostFloat):
        return np.array(number, dtype).view(BITS_OF[dtype]).item()
    return size_of(reinterpret(scalar_of(number, dtype), dtype, BITS_OF[dtype]), number.guards)


def from_bits(bits: Size, dtype: DType) -> Scalar:
    return reinterpret(value_of(bits, BITS_OF[dtype]), BITS_OF[dtype], dtype)
