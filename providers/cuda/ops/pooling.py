"""Pools. A window is reduced within one thread, but a whole plane or one of a few large windows by a row kernel."""

import math
from collections.abc import Callable, Sequence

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
    return maxima, _offsets_of_maxima(x, maxima, window, storage_order)


def _offsets_of_maxima(x: Tensor, maxima: Tensor, window: Window, storage_order: int) -> Tensor:
    spatial, nowhere = x.shape[2:], scalars.constant(highest(INT64), INT64)

    def element(index: Coordinates) -> Scalar:
        def candidate(source: Coordinates) -> Scalar:
            is_maximum = equal(x[source], maxima[index]) | scalars.is_nan(x[source])
            return select(is_maximum, value_of(ravel(source[2:], spatial)), nowhere)

        first = _over_window(x, window, index, "minimum", candidate, nowhere)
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


def _pooled(x: Tensor, window: Window, combine: str, builder: Builder) -> Tensor:
    neutral = scalars.identity_of(combine, x.dtype)
    shape: list[Size] = [*x.shape[:2], *window.output]
    taps, windows = (example_of(math.prod(sizes)) for sizes in (window.kernel, shape))
    if taps < _LARGE_WINDOW or windows > _LARGE_WINDOW * builder.target.wave or x.is_empty:
        return define(shape, x.dtype, lambda index: _over_window(x, window, index, combine, x.__getitem__, neutral))
    rank, unfolded_shape = len(shape), (*shape, *window.kernel)
    unfolded = define(
        unfolded_shape, x.dtype, lambda index: _at_tap(x, window, index[:rank], index[rank:], x.__getitem__, neutral)
    )
    combined = reduce(combine, unfolded, range(rank, unfolded.rank), builder)
    return elementwise(lambda value: value, reshape(combined, shape), dtype=x.dtype)


def _over_window(
    x: Tensor, window: Window, index: Coordinates, combine: str, term: Callable[[Coordinates], Scalar], neutral: Scalar
) -> Scalar:
    """Combine `term` over the places of `x` that the window at `index` covers."""
    return reduce_window(window.kernel, combine, lambda tap: _at_tap(x, window, index, tap, term, neutral))


def _at_tap(
    x: Tensor,
    window: Window,
    index: Coordinates,
    tap: Coordinates,
    term: Callable[[Coordinates], Scalar],
    neutral: Scalar,
) -> Scalar:
    sources = [_source(window, axis, at, offset) for axis, (at, offset) in enumerate(zip(index[2:], tap, strict=True))]
    is_inside = all_of([within(source, size) for source, size in zip(sources, x.shape[2:], strict=True)])
    return choose(is_inside, term((*index[:2], *sources)), neutral)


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
