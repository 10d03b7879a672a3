"""Reductions, and their running forms such as CumSum."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from onnx_gpu.operators.inputs import HostArray, listed_or_none, only_element
from onnx_gpu.operators.shapes import normalize_axis, reduced_axes
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.kernels.reductions import chunks_if_split, reduce
from onnx_gpu.providers.cuda.kernels.scan import LOG_SUM_EXP, PRODUCT, SUM, Accumulation, scan
from onnx_gpu.providers.cuda.registry import operators
from onnx_gpu.providers.cuda.sizes.polynomial import Index
from onnx_gpu.providers.cuda.values.element_types import FLOAT64, INT64, UINT64, compute_type, highest, is_float
from onnx_gpu.providers.cuda.values.scalars import (
    Scalar,
    apply,
    at_least,
    cast,
    choose,
    equal,
    is_nan,
    select,
    value_of,
)
from onnx_gpu.providers.cuda.values.tensor import Coordinates, Tensor, define
from onnx_gpu.providers.cuda.values.views import broadcast_read, convert, elementwise, reshape, rounded, widened

_Reduction = Callable[[Tensor, Sequence[int], Builder], Tensor]  # it keeps the reduced axes, and may widen the type


def without_axes(x: Tensor, axes: Sequence[int]) -> Tensor:
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


def _reduction(op_type: str) -> Callable[[_Reduction], _Reduction]:
    def register(function: _Reduction) -> _Reduction:
        @operators.register(op_type, host=["axes"])
        def lower(
            x: Tensor, axes: HostArray | None = None, *, keepdims: int, noop_with_empty_axes: int = 0, builder: Builder
        ) -> Tensor:
            reduced = reduced_axes(listed_or_none(axes), x.rank, noop_with_empty_axes)
            wide = function(widened(x), reduced, builder)
            result = elementwise(lambda value: cast(value, compute_type(x.dtype)), wide, dtype=x.dtype)
            return result if keepdims else without_axes(result, reduced)

        return function

    return register


sum_over = _reduction("ReduceSum")(partial(reduce, "add"))
max_over = _reduction("ReduceMax")(partial(reduce, "maximum"))
_reduction("ReduceMin")(partial(reduce, "minimum"))
_reduction("ReduceProd")(partial(reduce, "multiply"))


@_reduction("ReduceMean")
def mean_over(x: Tensor, axes: Sequence[int], builder: Builder) -> Tensor:
    if not is_float(x.dtype):  # the mean fits the type even where the sum does not
        x = convert(x, UINT64 if x.dtype.kind == "u" else INT64)
    count = math.prod(x.shape[axis] for axis in axes)
    return elementwise(lambda total: total / count, sum_over(x, axes, builder))


@_reduction("ReduceSumSquare")
def _sum_of_squares(x: Tensor, axes: Sequence[int], builder: Builder) -> Tensor:
    return sum_over(elementwise(lambda value: value * value, x), axes, builder)


@_reduction("ReduceL1")
def l1_norm(x: Tensor, axes: Sequence[int], builder: Builder) -> Tensor:
    return sum_over(elementwise(abs, x), axes, builder)


@_reduction("ReduceL2")
def l2_norm(x: Tensor, axes: Sequence[int], builder: Builder) -> Tensor:
    return elementwise(lambda total: apply("sqrt", total), _sum_of_squares(_as_float(x), axes, builder))


@_reduction("ReduceLogSum")
def _log_sum(x: Tensor, axes: Sequence[int], builder: Builder) -> Tensor:
    return elementwise(lambda total: apply("log", total), sum_over(_as_float(x), axes, builder))


@_reduction("ReduceLogSumExp")
def _log_sum_exp(x: Tensor, axes: Sequence[int], builder: Builder) -> Tensor:
    x = _as_float(x)
    peak = elementwise(lambda value: select(abs(value) < math.inf, value, 0), max_over(x, axes, builder))
    total = sum_over(elementwise(lambda value, top: apply("exp", value - top), x, peak), axes, builder)
    return elementwise(lambda value, top: apply("log", value) + top, total, peak)


def _as_float(x: Tensor) -> Tensor:
    return x if is_float(x.dtype) else convert(x, FLOAT64)


def _position_of(
    extreme: str, x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0, builder: Builder
) -> Tensor:
    """Two passes: one finds the extreme, which is NaN if there is any, and one the first or last place that has it."""
    if x.rank == 0:
        return define((), INT64, lambda index: value_of(0))
    axis = normalize_axis(axis, x.rank)
    if x.shape[axis] == 0:
        raise ValueError(f"axis {axis} has no element to choose")
    x, (choice, nowhere) = rounded(x), ("maximum", -1) if select_last_index else ("minimum", highest(INT64))

    def candidate(value: Scalar, place: Scalar, best: Scalar) -> Scalar:
        return select(equal(value, best) | is_nan(value), place, nowhere)

    if chunks := chunks_if_split(x, [axis], builder):
        best = chunks.reduce(extreme, lambda value, index, chunk: value)
        place = chunks.reduce(choice, lambda value, index, chunk: candidate(value, value_of(index[axis]), best[chunk]))
        values, places = chunks.partials(best.__getitem__, place.__getitem__)
        found = chunks.merge(extreme, lambda chunk, row: values[chunk])
        result = chunks.merge(choice, lambda chunk, row: candidate(values[chunk], places[chunk], found[row]))
    else:
        found = reduce(extreme, x, [axis], builder)
        places = define(
            x.shape, INT64, lambda at: candidate(x[at], value_of(at[axis]), broadcast_read(found, at, x.shape))
        )
        result = reduce(choice, places, [axis], builder)
    return result if keepdims else without_axes(result, [axis])


arg_max = operators.register("ArgMax")(partial(_position_of, "maximum"))
operators.register("ArgMin")(partial(_position_of, "minimum"))


@operators.register("CumSum", host=["axis"])
def cumulative_sum(x: Tensor, axis: HostArray, *, exclusive: int, reverse: int, builder: Builder) -> Tensor:
    return convert(_directed_scan(x, only_element(axis, "axis"), SUM, exclusive, reverse, builder), x.dtype)


@operators.register("CumProd", host=["axis"])
def cumulative_product(x: Tensor, axis: HostArray, *, exclusive: int, reverse: int, builder: Builder) -> Tensor:
    # In float64, since the product of a stretch of a row may overflow where no product from the row's start does.
    wide = convert(x, FLOAT64) if is_float(x.dtype) else x
    return convert(_directed_scan(wide, only_element(axis, "axis"), PRODUCT, exclusive, reverse, builder), x.dtype)


@operators.register("LogCumSumExp")
def log_cumulative_sum_exp(x: Tensor, *, axis: int, builder: Builder) -> Tensor:
    # In float64, since each step rounds a logarithm that is large beside what the step adds to it.
    return convert(scan(convert(x, FLOAT64), normalize_axis(axis, x.rank), LOG_SUM_EXP, builder), x.dtype)


def _directed_scan(x: Tensor, axis: int, how: Accumulation, exclusive: int, reverse: int, builder: Builder) -> Tensor:
    axis = normalize_axis(axis, x.rank)

    def moved(tensor: Tensor, source: Callable[[Index], Index]) -> Tensor:
        def element(index: Coordinates) -> Scalar:
            at = source(index[axis])
            return choose(at_least(at, 0), tensor[(*index[:axis], at, *index[axis + 1 :])], how.identity)

        return define(tensor.shape, tensor.dtype, element)

    def directed(tensor: Tensor) -> Tensor:
        return moved(tensor, lambda at: x.shape[axis] - 1 - at) if reverse else tensor

    terms = moved(directed(x), lambda at: at - 1) if exclusive else directed(x)
    return directed(scan(terms, axis, how, builder))
