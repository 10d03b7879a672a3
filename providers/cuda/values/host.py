"""Computes small tensors on the host, over constants and symbolic sizes. This is how shape arithmetic runs."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_gpu.ir.limits import MAX_HOST_ELEMENTS
from onnx_gpu.operators.failures import index_out_of_range
from onnx_gpu.operators.sizes import Size
from onnx_gpu.providers.cuda.sizes.dim import Dim, Guards
from onnx_gpu.providers.cuda.sizes.division import ravel
from onnx_gpu.providers.cuda.sizes.polynomial import Index, Variable
from onnx_gpu.providers.cuda.values import scalars
from onnx_gpu.providers.cuda.values.contraction import round_every_product
from onnx_gpu.providers.cuda.values.element_types import BOOL, INT64, DType, highest, lowest
from onnx_gpu.providers.cuda.values.float_sizes import size_of, with_sizes
from onnx_gpu.providers.cuda.values.host_floats import BITS_OF, HostFloat, as_float
from onnx_gpu.providers.cuda.values.rewrite import Rewriter
from onnx_gpu.providers.cuda.values.scalars import Constant, IndexValue, Scalar
from onnx_gpu.providers.cuda.values.tensor import Tensor, define, from_host_values

_MAX_SYMBOLIC_NODES = 64  # in a tensor of floats, beyond which its sizes are pinned


def _towards_zero(floored: Callable[[Size, Size], Size]) -> Callable[[Size, Size], Size | None]:
    def compute(dividend: Size, divisor: Size) -> Size | None:
        if divisor <= 0:
            return None
        return floored(dividend, divisor) if dividend >= 0 else -floored(-dividend, divisor)

    return compute


_ON_SIZES: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": _towards_zero(operator.floordiv),
    "fmod": _towards_zero(operator.mod),
    "negate": operator.neg,
    "abs": abs,
    "minimum": min,
    "maximum": max,
    "equal": operator.eq,
    "less": operator.lt,
    "less_equal": operator.le,
}


def host_values(tensor: Tensor, guards: Guards, *, keeps_floats: bool = False) -> NDArray[Any]:
    """The elements of a tensor that depends only on constants and sizes.

    Where any is symbolic, the array's type is `object`. A float pins the sizes that it follows from, unless the caller
    `keeps_floats`, each as a `HostFloat`.
    """
    if tensor.view and tensor.view.buffer.array is not None and tensor.formula is None:
        return tensor.view.buffer.array
    shape = _within_limit(tuple(map(int, tensor.shape)))
    evaluation = _Evaluation({}, guards)
    nodes = [evaluation.scalar(tensor[index]) for index in np.ndindex(shape)]
    entries = [
        HostFloat(scalars.cast(node, tensor.dtype), guards)
        if keeps_floats and tensor.dtype in BITS_OF and not isinstance(node, Constant)
        else evaluation.number(node)
        for node in nodes
    ]
    is_symbolic = any(isinstance(each, Dim | HostFloat) for each in entries)
    if is_symbolic and tensor.dtype in BITS_OF:  # rounded as the array would have
        entries = [each if isinstance(each, HostFloat) else as_float(each, tensor.dtype) for each in entries]
    values = np.empty(len(entries), object)
    values[:] = entries
    return values.reshape(shape).astype(object if is_symbolic else tensor.dtype)


def host_tensor(tensor: Tensor, guards: Guards) -> Tensor:
    """`host_values` as a tensor. Floats that follow from sizes stay formulas, since they may become sizes again."""
    if tensor.dtype.kind == "f" and tensor.formula and tensor.size <= _MAX_SYMBOLIC_NODES:
        shape, evaluation = tuple(map(int, tensor.shape)), _Evaluation({}, guards)
        entries = [evaluation.scalar(tensor[index]) for index in np.ndindex(shape)]
        if not all(isinstance(each, Constant) for each in entries):
            entries = [scalars.cast(each, tensor.dtype) for each in entries]
            if len(list(scalars.walk(entries))) <= _MAX_SYMBOLIC_NODES:
                result = define(shape, tensor.dtype, lambda index: scalars.lookup(entries, ravel(index, shape)))
                round_every_product(result)  # in a kernel too, as the host does
                return result
    return from_host_values(host_values(tensor, guards), tensor.dtype)


def _within_limit(shape: tuple[int, ...]) -> tuple[int, ...]:
    if math.prod(filter(None, shape)) > MAX_HOST_ELEMENTS:
        raise ValueError(f"shape arithmetic on {list(shape)} is over the limit of {MAX_HOST_ELEMENTS:,} elements")
    return shape


class _Evaluation(Rewriter):
    """Reduces every node to a constant, to the value of a size, or to a float that follows from those."""

    def __init__(self, substitutions: Mapping[Variable, Index], guards: Guards) -> None:
        super().__init__(substitutions)
        self._guards = guards

    def number(self, node: Scalar) -> Size:
        if isinstance(node, IndexValue):
            return self._guards.wrap(node.indices[0])
        return self._pinned(node).value.item()

    def visit(self, node: Scalar) -> Scalar:
        match node:
            case scalars.Read():
                return self._read(node.tensor, [self._pinned_index(index) for index in node.indices])
            case scalars.Select(operands=(condition, if_true, if_false)):
                return self.scalar(if_true if self.number(self.scalar(condition)) else if_false)
            case scalars.Masked(operands=(mask, value)):
                return self.scalar(value) if self.number(self.scalar(mask)) else scalars.constant(0, node.dtype)
            case scalars.NonNegative(indices=(index,)):
                return scalars.constant(self._guards.is_nonnegative(self.index(index)), BOOL)
            case IndexValue(indices=(index,)):
                return self._typed(self._guards.wrap(self.index(index)), node.dtype)
            case scalars.CheckedIndex(operands=(value, _), indices=(extent,)):
                given, size = self.number(self.scalar(value)), self._guards.wrap(extent)
                if not (-size if node.from_end else 0) <= given < size:
                    raise index_out_of_range(given, size, from_end=node.from_end)  # type: ignore[arg-type]
                return scalars.value_of(given + size if given < 0 else given)
            case scalars.Reduction():
                return self._reduce(node)
        return self._fold(node, [self.scalar(operand) for operand in node.operands])

    def _pinned(self, node: Scalar) -> Constant:
        return node if isinstance(node, Constant) else with_sizes(node, lambda size: int(self._guards.wrap(size)))

    def _pinned_index(self, index: Index) -> int:
        return int(self._guards.wrap(self.index(index)))

    def _read(self, tensor: Tensor, index: list[int]) -> Scalar:
        if tensor.formula:
            return _Evaluation(tensor.formula.substitutions(index), self._guards).scalar(tensor.formula.body)
        assert tensor.view is not None
        buffer = tensor.view.buffer
        buffer = dataclasses.replace(buffer, is_data=False) if buffer.is_data else buffer
        return scalars.load(buffer, tensor.view.position(index), scalars.TRUE)

    def _reduce(self, node: scalars.Reduction) -> Scalar:
        total = scalars.identity_of(node.combine, node.dtype)
        extents = _within_limit(tuple(int(self._guards.wrap(variable.extent)) for variable in node.over))
        for at in itertools.product(*map(range, extents)):
            inner = _Evaluation({**self.substitutions, **dict(zip(node.over, at, strict=True))}, self._guards)
            combined = scalars.apply(node.combine, total, inner.scalar(node.body))
            total = self._fold(combined, list(combined.operands))
        return total

    def _fold(self, node: Scalar, operands: list[Scalar]) -> Scalar:
        if node.dtype.kind == "f" or all(isinstance(operand, Constant) for operand in operands):
            return node.rebuild(operands, ())
        if operands[0].dtype.kind != "f":
            numbers = [self.number(operand) for operand in operands]
            if isinstance(node, scalars.Convert) and node.target.kind in "biu":
                return self._typed(numbers[0] != 0 if node.target == BOOL else numbers[0], node.dtype)
            compute = _ON_SIZES.get(node.name) if isinstance(node, scalars.Apply) else None
            if compute and (result := compute(*numbers)) is not None:
                return self._typed(result, node.dtype)
        if node.dtype.kind in "biu":
            size = size_of(node.rebuild(operands, ()), self._guards)  # by arithmetic that a polynomial lacks
            return self._typed(size != 0 if node.dtype == BOOL else size, node.dtype)
        return node.rebuild(list(map(self._pinned, operands)), ())

    def _typed(self, number: Size, dtype: DType) -> Scalar:
        if isinstance(number, Dim) and dtype.kind in "iu":
            most = min(highest(dtype), highest(INT64))  # as the parameter block holds it
            if lowest(dtype) <= number <= most:  # type: ignore[operator]
                return scalars.value_of(number, dtype)
        if isinstance(number, Dim) and dtype.kind == "f":
            return scalars.cast(scalars.value_of(number), dtype)
        wrapped = (int(number) + 2**63) % 2**64 - 2**63
        return scalars.constant(wrapped, dtype)
