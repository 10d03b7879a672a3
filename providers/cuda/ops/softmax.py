"""Softmax, LogSoftmax and Hardmax."""

import math
from collections.abc import Callable, Sequence

from onnx_gpu.operators.shapes import flattened, normalize_axis
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.kernels.chunks import Chunks
from onnx_gpu.providers.cuda.kernels.reductions import chunks_if_split, reduce
from onnx_gpu.providers.cuda.ops.reductions import arg_max, max_over, sum_over
from onnx_gpu.providers.cuda.registry import operators
from onnx_gpu.providers.cuda.values.scalars import Scalar, apply, cast, equal, select, value_of
from onnx_gpu.providers.cuda.values.tensor import Coordinates, Tensor, define
from onnx_gpu.providers.cuda.values.views import broadcast_read, elementwise, reshape, widened

_Normalization = Callable[[Tensor, Sequence[int], Builder], Tensor]


def _reduce(combine: str, x: Tensor, axes: Sequence[int], builder: Builder) -> Tensor:
    """A product behind it must stay lazy, since it may yet become part of attention."""
    return reduce(combine, x, axes, builder, makes_calls=False)


def _power_unless_peak(shifted: Scalar) -> Scalar:
    """The peak's own term, 1, is left out of a logarithm's sum, or it would swallow the terms of tiny probabilities."""
    return select(equal(shifted, 0), 0, apply("exp", shifted))


def _one_if_peak(shifted: Scalar) -> Scalar:
    return cast(equal(shifted, 0), shifted.dtype)


def _log_of_total(others: Scalar, peaks: Scalar) -> Scalar:
    return apply("log1p", others + (peaks - 1))


def _merged_statistics(chunks: Chunks, finish: Callable[[Scalar, Scalar], Scalar]) -> list[Tensor]:
    """Each row's peak, and `finish` of the sum of the other terms and the number of peaks."""
    highest = chunks.reduce("maximum", lambda value, index, chunk: value)

    def sum_of(term: Callable[[Scalar], Scalar]) -> Tensor:
        def shifted_term(value: Scalar, index: Coordinates, chunk: Coordinates) -> Scalar:
            return term(value - select(equal(highest[chunk], -math.inf), 0, highest[chunk]))  # a masked chunk adds 0

        return chunks.reduce("add", shifted_term)

    own = highest, sum_of(_power_unless_peak), sum_of(_one_if_peak)
    tops, rests, counts = chunks.partials(*(each.__getitem__ for each in own))
    peak = chunks.merge("maximum", lambda chunk, row: tops[chunk])

    def rest_in_row(chunk: Coordinates, row: Coordinates) -> Scalar:
        scaled = (rests[chunk] + counts[chunk]) * apply("exp", tops[chunk] - peak[row])
        return select(equal(tops[chunk], peak[row]), rests[chunk], scaled)

    others = chunks.merge("add", rest_in_row)
    peaks = chunks.merge("add", lambda chunk, row: select(equal(tops[chunk], peak[row]), counts[chunk], 0))
    return chunks.results(peak.__getitem__, lambda row: finish(others[row], peaks[row]))


def softmax(x: Tensor, axes: Sequence[int], builder: Builder) -> Tensor:
    wide = widened(x)
    if chunks := chunks_if_split(wide, axes, builder, makes_calls=False):
        statistics = _merged_statistics(chunks, lambda others, peaks: 1 / (others + peaks))
        result = elementwise(
            lambda value, peak, inverse: apply("exp", value - peak) * inverse, wide, *statistics, dtype=x.dtype
        )
    else:
        shifted = elementwise(Scalar.__sub__, wide, _reduce("maximum", wide, axes, builder))
        powers = elementwise(lambda value: apply("exp", value), shifted)
        totals = _reduce("add", powers, axes, builder)
        result = elementwise(lambda power, total: power * (1 / total), powers, totals, dtype=x.dtype)
    result.softmax_of = (x, axes[0]) if len(axes) == 1 else None
    return result


def log_softmax(x: Tensor, axes: Sequence[int], builder: Builder) -> Tensor:
    wide = widened(x)
    if chunks := chunks_if_split(wide, axes, builder):
        statistics = _merged_statistics(chunks, _log_of_total)
        return elementwise(lambda value, peak, total: value - peak - total, wide, *statistics, dtype=x.dtype)
    shifted = elementwise(Scalar.__sub__, wide, max_over(wide, axes, builder))
    sums = (sum_over(elementwise(term, shifted), axes, builder) for term in (_power_unless_peak, _one_if_peak))
    return elementwise(lambda value, *parts: value - _log_of_total(*parts), shifted, *sums, dtype=x.dtype)


def _hardmax(x: Tensor, axes: Sequence[int], builder: Builder) -> Tensor:
    if x.is_empty:
        return x
    if len(axes) > 1:
        return reshape(_hardmax(reshape(x, flattened(x.shape, axes[0])), [1], builder), x.shape)
    peak = arg_max(x, axis=axes[0], keepdims=1, builder=builder)

    def element(index: Coordinates) -> Scalar:
        return cast(equal(broadcast_read(peak, index, x.shape), value_of(index[axes[0]])), x.dtype)

    return define(x.shape, x.dtype, element)


def _register(op_type: str, function: _Normalization) -> None:
    @operators.register(op_type, since=13)
    def along_axis(x: Tensor, *, axis: int, builder: Builder) -> Tensor:
        return function(x, [normalize_axis(axis, x.rank)], builder)

    @operators.register(op_type, until=13)
    def from_axis_on(x: Tensor, *, axis: int, builder: Builder) -> Tensor:
        return function(x, range(normalize_axis(axis, x.rank), x.rank), builder)


_register("Softmax", softmax)
_register("LogSoftmax", log_softmax)
_register("Hardmax", _hardmax)
