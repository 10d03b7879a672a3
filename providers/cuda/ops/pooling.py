"""Pools. A window is reduced within one thread, but a whole plane or one of a few large windows by a row kernel."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import onnx_ir as ir

from onnx_gpu.operators import indexing
from onnx_gpu.operators.inputs import HostArray, listed_or_none
from onnx_gpu.operators.normalization import spatial_axes
from onnx_gpu.operators.sizes import Size
from onnx_gpu.operators.windows import Window, WindowAttributes, sliding_window
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.kernels.reductions import reduce, reduce_window
from onnx_gpu.providers.cuda.kernels.scatter import scatter
from onnx_gpu.providers.cuda.ops.indexing import position_on_axis
from onnx_gpu.providers.cuda.ops.reductions import max_over, mean_over, sum_over
from onnx_gpu.providers.cuda.registry import operators
from onnx_gpu.providers.cuda.sizes.division import ravel, unravel
from onnx_gpu.providers.cuda.sizes.polynomial import Index, example_of, plain
from onnx_gpu.providers.cuda.values import scalars
from onnx_gpu.providers.cuda.values.element_types import INT32, INT64, DType, highest
from onnx_gpu.providers.cuda.values.scalars import (
    Scalar,
    all_of,
    apply,
    cast,
    choose,
    equal,
    select,
    value_of,
    within,
)
from onnx_gpu.providers.cuda.values.tensor import Coordinates, Tensor, define
from onnx_gpu.providers.cuda.values.views import elementwise, reshape, rounded, widened

_Term = Callable[[Coordinates, Coordinates], Scalar]  # of a window's index, and that of a place in it

_LARGE_WINDOW = 256  # taps; and as many windows for each multiprocessor keep it busy with a thread each


@operators.register("MaxPool")
def max_pool(
    x: Tensor,
    *,
    attributes: WindowAttributes,
    storage_order: int = 0,
    output_dtypes: Sequence[DType | None],
    builder: Builder,
) -> tuple[Tensor, ...]:
    window = sliding_window(x.shape[2:], attributes)
    if len(output_dtypes) == 1 or output_dtypes[1] is None:
        return (_pooled(x, window, "maximum", builder),)
    x = rounded(x)
    maxima = _pooled(x, window, "maximum", builder)
    return maxima, _offsets_of_maxima(x, maxima, window, storage_order, builder)


def _offsets_of_maxima(x: Tensor, maxima: Tensor, window: Window, storage_order: int, builder: Builder) -> Tensor:
    spatial, nowhere = x.shape[2:], scalars.constant(highest(INT64), INT64)

    def candidate(index: Coordinates, source: Coordinates) -> Scalar:
        is_maximum = equal(x[source], maxima[index]) | scalars.is_nan(x[source])
        return select(is_maximum, value_of(ravel(source[2:], spatial)), nowhere)

    firsts = _pooled(x, window, "minimum", builder, candidate, INT64)

    def element(index: Coordinates) -> Scalar:
        first = firsts[index]
        is_found = first < nowhere
        place = unravel(scalars.as_index(select(is_found, first, 0), math.prod(spatial)), spatial)
        offset = ravel(place[::-1], spatial[::-1]) if storage_order else ravel(place, spatial)
        return select(is_found, value_of(ravel(index[:2], x.shape[:2]) * math.prod(spatial) + offset), -1)

    return define(maxima.shape, INT64, (lambda _: -1) if x.is_empty else element)


@operators.register("AveragePool")
def average_pool(x: Tensor, *, attributes: WindowAttributes, count_include_pad: int = 0, builder: Builder) -> Tensor:
    window = sliding_window(x.shape[2:], attributes)
    totals = _pooled(widened(x), window, "add", builder)

    def taps_counted(axis: int, at: Index) -> Scalar:
        """Declared padding may count, but never the overhang of `ceil_mode`."""
        before, after = (window.pads_before[axis], window.pads_after[axis]) if count_include_pad else (0, 0)

        def counts(tap: Coordinates) -> Scalar:
            return cast(within(_source(window, axis, at, tap[0]) + before, x.shape[2 + axis] + before + after), INT32)

        return reduce_window([window.kernel[axis]], "add", counts)

    def element(index: Coordinates) -> Scalar:
        count = scalars.combine_all("multiply", [taps_counted(axis, at) for axis, at in enumerate(index[2:])])
        return totals[index] / cast(scalars.maximum(count, 1), totals.dtype)

    return define(totals.shape, x.dtype, element)


@operators.register("LpPool")
def lp_pool(x: Tensor, *, attributes: WindowAttributes, p: float, builder: Builder) -> Tensor:
    window = sliding_window(x.shape[2:], attributes)
    return _lp_norm(x, p, lambda powers: _pooled(powers, window, "add", builder))


@operators.register("GlobalAveragePool")
def global_average_pool(x: Tensor, *, builder: Builder) -> Tensor:
    return elementwise(lambda value: value, mean_over(x, spatial_axes(x.shape), builder), dtype=x.dtype)


@operators.register("GlobalMaxPool")
def global_max_pool(x: Tensor, *, builder: Builder) -> Tensor:
    return elementwise(lambda value: value, max_over(x, spatial_axes(x.shape), builder), dtype=x.dtype)


@operators.register("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: float, builder: Builder) -> Tensor:
    return _lp_norm(x, p, lambda powers: sum_over(powers, spatial_axes(x.shape), builder))


def _lp_norm(x: Tensor, p: float, add_up: Callable[[Tensor], Tensor]) -> Tensor:
    if p <= 0:
        raise ValueError(f"p must be positive, not {p}")
    totals = add_up(elementwise(lambda value: apply("power", abs(value), p), widened(x)))
    return elementwise(lambda total: apply("power", total, 1 / p), totals, dtype=x.dtype)


def _pooled(
    x: Tensor, window: Window, combine: str, builder: Builder, term: _Term | None = None, dtype: DType | None = None
) -> Tensor:
    """Combines the elements of `x` that each window covers, or else a `term` of type `dtype` for each."""
    dtype = x.dtype if dtype is None else dtype
    shape: list[Size] = [*x.shape[:2], *window.output]

    def at_tap(index: Coordinates, tap: Coordinates) -> Scalar:
        places = [_source(window, axis, *pair) for axis, pair in enumerate(zip(index[2:], tap, strict=True))]
        is_inside = all_of([within(place, size) for place, size in zip(places, x.shape[2:], strict=True)])
        source = (*index[:2], *places)
        return choose(is_inside, term(index, source) if term else x[source], scalars.identity_of(combine, dtype))

    taps, windows = (example_of(math.prod(sizes)) for sizes in (window.kernel, shape))
    if taps < _LARGE_WINDOW or windows > _LARGE_WINDOW * builder.target.wave or x.is_empty:
        return define(shape, dtype, lambda index: reduce_window(window.kernel, combine, partial(at_tap, index)))
    unfolded = define((*shape, *window.kernel), dtype, lambda index: at_tap(index[: x.rank], index[x.rank :]))
    combined = reduce(combine, unfolded, range(x.rank, unfolded.rank), builder)
    return elementwise(lambda value: value, reshape(combined, shape), dtype=dtype)


def _source(window: Window, axis: int, at: Index, tap: Index) -> Index:
    return at * window.strides[axis] + tap * window.dilations[axis] - plain(window.pads_before[axis])


@operators.register("MaxUnpool", host=["output_shape"])
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: HostArray | None = None,
    *,
    attributes: WindowAttributes,
    builder: Builder,
    node: ir.Node,
) -> Tensor:
    shape = indexing.unpooled_shape(x.shape, indices.shape, listed_or_none(output_shape), attributes)
    zeros = define(shape, x.dtype, lambda _: 0)
    places = elementwise(lambda index: value_of(position_on_axis(index, zeros.size, node)), indices)
    return scatter(zeros, zeros.rank, places, x, "none", builder)
