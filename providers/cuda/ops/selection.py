"""Operators that keep some elements.

Where their number depends on the data, each gives room for all, and then a count: see `planning/data_dependent.py`.
"""

import math

from onnx_gpu.operators.indexing import check_compress_condition, check_top_k
from onnx_gpu.operators.inputs import HostArray, only_element
from onnx_gpu.operators.shapes import normalize_axis
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.kernels.reductions import reduce
from onnx_gpu.providers.cuda.kernels.scan import partition
from onnx_gpu.providers.cuda.kernels.scatter import inverse_permutation
from onnx_gpu.providers.cuda.kernels.sort import (
    settled,
    sorted_positions,
)
from onnx_gpu.providers.cuda.registry import operators
from onnx_gpu.providers.cuda.sizes.division import ravel, unravel
from onnx_gpu.providers.cuda.values.element_types import BOOL, INT32, INT64
from onnx_gpu.providers.cuda.values.scalars import (
    Scalar,
    as_index,
    at_least,
    cast,
    choose,
    equal,
    is_nan,
    lookup,
    value_of,
)
from onnx_gpu.providers.cuda.values.tensor import Coordinates, Tensor, define
from onnx_gpu.providers.cuda.values.views import convert, elementwise, narrow, reshape, rounded, transpose


@operators.register("NonZero")
def non_zero(x: Tensor, *, builder: Builder) -> tuple[Tensor, Tensor]:
    found = partition(convert(reshape(rounded(x), [x.size]), BOOL), builder)

    def coordinate(index: Coordinates) -> Scalar:
        position = as_index(found.sources[index[1:]], x.size)
        return lookup([value_of(at) for at in unravel(position, x.shape)], index[0])

    return define((x.rank, x.size), INT64, coordinate), found.count


@operators.register("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None, builder: Builder) -> tuple[Tensor, Tensor]:
    check_compress_condition(condition.shape)
    x, axis = _flat_unless_given(x, axis)
    found = partition(narrow(condition, 0, 0, min(condition.size, x.shape[axis])), builder)
    return _taken(x, found.sources, axis), found.count


@operators.register("Unique")
def unique(x: Tensor, *, sorted: int, axis: int | None = None, builder: Builder) -> tuple[Tensor, ...]:
    """Sorts the slices, which puts equal ones in a run that starts with the one that came first."""
    x, axis = _flat_unless_given(x, axis)
    length = x.shape[axis]
    if length == 0:
        nothing = [define([0], INT64, lambda _: 0) for _ in range(3)]
        return x, *nothing, define([1], INT64, lambda _: 0)
    x = settled(x, builder)
    items = _slices_as_rows(x, axis)
    order = reshape(sorted_positions(reshape(items, (1, *items.shape)), length, builder), [length])
    starts_run = _differs_from_previous(_taken(items, order, 0), builder)
    builder.store(starts_run)
    runs = partition(starts_run, builder)
    ranks = inverse_permutation(order, builder)

    def run_length(index: Coordinates) -> Scalar:
        (run,) = index
        end = choose(value_of(run + 1) < runs.count[(0,)], runs.sources[(run + 1,)], length)
        return end - runs.sources[index]

    first, counts = _taken(order, runs.sources, 0), define([length], order.dtype, run_length)
    inverse = elementwise(lambda so_far: so_far - 1, _taken(runs.chosen_so_far, ranks, 0))
    if not sorted:
        firsts = partition(_taken(starts_run, ranks, 0), builder)
        counts = _taken(counts, _taken(inverse, firsts.sources, 0), 0)
        first, inverse = firsts.sources, _taken(firsts.destinations, _taken(first, inverse, 0), 0)
    return _taken(x, first, axis), *(convert(each, INT64) for each in (first, inverse, counts)), runs.count


def _flat_unless_given(x: Tensor, axis: int | None) -> tuple[Tensor, int]:
    return (reshape(x, [x.size]), 0) if axis is None else (x, normalize_axis(axis, x.rank))


def _slices_as_rows(x: Tensor, axis: int) -> Tensor:
    """Slices with no elements are all equal, as zeros are."""
    if x.is_empty:
        return define((x.shape[axis], 1), INT32, lambda _: 0)
    others = [other for other in range(x.rank) if other != axis]
    return reshape(transpose(x, [axis, *others]), (x.shape[axis], math.prod(x.shape[other] for other in others)))


def _differs_from_previous(rows: Tensor, builder: Builder) -> Tensor:
    """True for the first row. NaN equals NaN."""

    def differs(index: Coordinates) -> Scalar:
        own, previous = rows[index], rows[index[0] - 1, index[1]]
        is_same = equal(own, previous) | (is_nan(own) & is_nan(previous))
        return cast(choose(at_least(index[0], 1), ~is_same, True), INT32)

    return convert(reshape(reduce("maximum", define(rows.shape, INT32, differs), [1], builder), rows.shape[:1]), BOOL)


def _taken(x: Tensor, positions: Tensor, axis: int) -> Tensor:
    """The slices at a vector of positions that are known to be in range."""

    def element(index: Coordinates) -> Scalar:
        return x[(*index[:axis], as_index(positions[(index[axis],)], x.shape[axis]), *index[axis + 1 :])]

    return define((*x.shape[:axis], positions.size, *x.shape[axis + 1 :]), x.dtype, element)


@operators.register("TopK", host=["k"])
def top_k(
    x: Tensor, k: HostArray, *, axis: int, largest: int = 1, sorted: int = 1, builder: Builder
) -> tuple[Tensor, Tensor]:
    """Always sorted. NaN ranks highest, and the lower index wins a tie."""
    axis = normalize_axis(axis, x.rank)
    count, length = only_element(k, "k"), x.shape[axis]
    check_top_k(count, length)
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    if x.is_empty or count == 0:
        return define(shape, x.dtype, lambda _: 0), define(shape, INT64, lambda _: 0)
    x = settled(x, builder)
    others = [other for other in range(x.rank) if other != axis]
    row_shape = [x.shape[other] for other in others]
    items = reshape(transpose(x, [*others, axis]), (math.prod(row_shape), length, 1))
    order = sorted_positions(items, count, builder, descending=bool(largest))

    def position(index: Coordinates) -> Scalar:
        return order[ravel([index[other] for other in others], row_shape), index[axis]]

    def value(index: Coordinates) -> Scalar:
        return x[(*index[:axis], as_index(position(index), length), *index[axis + 1 :])]

    return define(shape, x.dtype, value), define(shape, INT64, lambda index: cast(position(index), INT64))
