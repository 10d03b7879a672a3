"""Operators that keep some elements. Each gives room for all, and then a count: see `planning/data_dependent.py`."""

import math
from dataclasses import dataclass

from onnx_gpu.operators.indexing import check_compress_condition
from onnx_gpu.operators.shapes import normalize_axis
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.ops.scans import SUM, scan
from onnx_gpu.providers.cuda.ops.scattering import inverse_permutation
from onnx_gpu.providers.cuda.ops.sorting import settled, sorted_positions
from onnx_gpu.providers.cuda.registry import operators
from onnx_gpu.providers.cuda.sizes.division import unravel
from onnx_gpu.providers.cuda.values.element_types import BOOL, INT32, INT64
from onnx_gpu.providers.cuda.values.positions import position_type
from onnx_gpu.providers.cuda.values.reductions import reduce
from onnx_gpu.providers.cuda.values.scalars import (
    Scalar,
    as_index,
    at_least,
    cast,
    choose,
    equal,
    is_nan,
    lookup,
    select,
    value_of,
)
from onnx_gpu.providers.cuda.values.tensor import Coordinates, Tensor, define
from onnx_gpu.providers.cuda.values.views import convert, elementwise, narrow, reshape, rounded, transpose


@dataclass(frozen=True)
class Partition:
    """A vector's positions with the chosen ones first, and otherwise in order. Beyond `count` they are in range too."""

    sources: Tensor  # for each new position, the old one
    destinations: Tensor  # for each old position, the new one
    chosen_so_far: Tensor  # up to and including each old position
    count: Tensor  # int64, of shape [1]


def partition(is_chosen: Tensor, builder: Builder) -> Partition:
    (length,) = is_chosen.shape
    dtype = position_type(length)
    so_far = scan(convert(is_chosen, dtype), 0, SUM, builder)

    def destination(index: Coordinates) -> Scalar:
        # From the sums alone. Were `is_chosen` computed again and rounded otherwise, this would be no permutation.
        (at,) = index
        before = choose(at_least(at, 1), so_far[(at - 1,)], 0)
        return select(so_far[index] > before, before, so_far[(length - 1,)] + (value_of(at, dtype) - before))

    destinations = define([length], dtype, destination)
    sources = destinations if destinations.is_empty else inverse_permutation(destinations, builder)
    return Partition(sources, destinations, so_far, define([1], INT64, lambda _: cast(so_far[(length - 1,)], INT64)))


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
    starts_run = _differs_from_previous(_taken(items, order, 0))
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


def _differs_from_previous(rows: Tensor) -> Tensor:
    """True for the first row. NaN equals NaN."""

    def differs(index: Coordinates) -> Scalar:
        own, previous = rows[index], rows[index[0] - 1, index[1]]
        is_same = equal(own, previous) | (is_nan(own) & is_nan(previous))
        return cast(choose(at_least(index[0], 1), ~is_same, True), INT32)

    return convert(reshape(reduce(define(rows.shape, INT32, differs), [1], "maximum"), rows.shape[:1]), BOOL)


def _taken(x: Tensor, positions: Tensor, axis: int) -> Tensor:
    """The slices at a vector of positions that are known to be in range."""

    def element(index: Coordinates) -> Scalar:
        return x[(*index[:axis], as_index(positions[(index[axis],)], x.shape[axis]), *index[axis + 1 :])]

    return define((*x.shape[:axis], positions.size, *x.shape[axis + 1 :]), x.dtype, element)
