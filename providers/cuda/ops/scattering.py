"""Operators that write updates into a copy of a tensor. A bad index fills the run's error record.

Each is restated on rows: `data` is [rows, width], `updates` is [count, width], and `places` names a row for each.
"""

import math
from collections.abc import Sequence

import onnx_ir as ir

from onnx_gpu.operators import indexing
from onnx_gpu.operators.attention import cache_axis
from onnx_gpu.operators.inputs import HostArray, listed_or_none, shapes_of
from onnx_gpu.operators.sizes import Size, ceil_div
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.fusion.kernels import Elements, Pointer
from onnx_gpu.providers.cuda.ops.gathering import position_on_axis
from onnx_gpu.providers.cuda.registry import operators
from onnx_gpu.providers.cuda.sizes.division import ravel
from onnx_gpu.providers.cuda.values.element_types import BOOL, FLOAT64, INT32, INT64, UINT64, compute_type, is_float
from onnx_gpu.providers.cuda.values.positions import position_type
from onnx_gpu.providers.cuda.values.scalars import (
    Scalar,
    apply,
    as_index,
    cast,
    checked_index,
    choose,
    clamp,
    constant,
    maximum,
    select,
    value_of,
)
from onnx_gpu.providers.cuda.values.tensor import Coordinates, Patch, Tensor, define
from onnx_gpu.providers.cuda.values.views import convert, elementwise, reshape

_THREADS = 256

# The structs of `scatter.cuh`.
_OPERATIONS = {"add": "ScatterAdd", "mul": "ScatterMultiply", "max": "ScatterMaximum", "min": "ScatterMinimum"}


@operators.register("ScatterElements")
def scatter_elements(
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    axis: int,
    reduction: str = "none",
    builder: Builder,
    node: ir.Node,
) -> Tensor:
    indexing.check_updates(updates.shape, indices.shape)
    axis = indexing.element_axis(data.shape, indices.shape, axis)

    def place(index: Coordinates) -> Scalar:
        position = position_on_axis(indices[index], data.shape[axis], node)
        return value_of(ravel((*index[:axis], position, *index[axis + 1 :]), data.shape))

    return _scattered(data, data.rank, define(indices.shape, INT64, place), updates, reduction, builder)


@operators.register("ScatterND")
def scatter_nd(
    data: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none", builder: Builder, node: ir.Node
) -> Tensor:
    depth = indexing.scatter_nd_depth(data.shape, indices.shape, updates.shape)
    sizes = data.shape[:depth]

    def place(index: Coordinates) -> Scalar:
        picked = [position_on_axis(indices[(*index, axis)], size, node) for axis, size in enumerate(sizes)]
        return value_of(ravel(picked, sizes))

    return _scattered(data, depth, define(indices.shape[:-1], INT64, place), updates, reduction, builder)


@operators.register("MaxUnpool", host=["output_shape"])
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: HostArray | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    builder: Builder,
    node: ir.Node,
) -> Tensor:
    shape = indexing.unpooled_shape(x.shape, indices.shape, listed_or_none(output_shape), kernel_shape, pads, strides)
    zeros = define(shape, x.dtype, lambda _: 0)
    places = elementwise(lambda index: value_of(position_on_axis(index, zeros.size, node)), indices)
    return _scattered(zeros, zeros.rank, places, x, "none", builder)


@operators.register("TensorScatter")
def tensor_scatter(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int, mode: str, node: ir.Node
) -> Tensor:
    """The update is one run of each row, so every element of the cache can work out where it comes from."""
    axis = cache_axis(cache.shape, update.shape, shapes_of(starts)[0], axis, mode)
    size, length = cache.shape[axis], update.shape[axis]
    if update.is_empty:
        return cache

    def start_of(index: Coordinates) -> Scalar:
        if starts is None:
            return constant(0, INT64)
        start = starts[index[:1]]
        return _modulo(start, size) if mode == "circular" else _checked_start(start, length, size, node)

    def place(index: Coordinates) -> Coordinates:
        position = start_of(index) + value_of(index[axis])
        position = _modulo(position, size) if mode == "circular" else maximum(position, 0)  # after a bad start
        return *index[:axis], as_index(position, size), *index[axis + 1 :]

    def element(index: Coordinates) -> Scalar:
        offset = value_of(index[axis]) - start_of(index)
        offset = _modulo(offset, size) if mode == "circular" else offset
        source = as_index(clamp(offset, 0, length - 1), length)
        return choose(
            (offset >= 0) & (offset < length), update[(*index[:axis], source, *index[axis + 1 :])], cache[index]
        )

    result = define(cache.shape, cache.dtype, element)
    result.patch = Patch(cache, update, place)
    return result


def _modulo(value: Scalar, size: Size) -> Scalar:
    rest = apply("fmod", value, size)
    return select(rest < 0, rest + size, rest)


def _checked_start(start: Scalar, length: Size, size: Size, node: ir.Node) -> Scalar:
    """If `length` places from `start` do not all lie below `size`, the first that does not is reported."""
    last_or_first_bad = select((start < 0) | (start >= size), start, clamp(start + (length - 1), 0, size))
    return checked_index(last_or_first_bad, size, node, from_end=False) - value_of(length - 1)


def _scattered(data: Tensor, depth: int, places: Tensor, updates: Tensor, reduction: str, builder: Builder) -> Tensor:
    """`places` are row-major positions among the first `depth` axes of `data`."""
    indexing.check_reduction(reduction)
    if reduction == "mean":
        indexing.check_has_mean(data.dtype)
    if updates.is_empty:
        return data
    width = math.prod(data.shape[depth:])
    rows = reshape(data, (math.prod(data.shape[:depth]), width))
    places, updates = reshape(places, [places.size]), reshape(updates, (places.size, width))
    if reduction == "none":
        result = _overwritten(rows, places, updates, builder)
    elif reduction == "mean":
        result = _averaged(rows, places, updates, builder)
    else:
        result = _combined(rows, places, updates, reduction, builder)
    return reshape(convert(result, data.dtype), data.shape)


def _overwritten(data: Tensor, places: Tensor, updates: Tensor, builder: Builder) -> Tensor:
    """Only the updates' numbers are scattered. So the last of any repeats wins, and `data` is not copied first."""
    dtype = position_type(places.size)
    numbers = define((places.size, 1), dtype, lambda index: value_of(index[0], dtype))
    winners = _combined(define((data.shape[0], 1), dtype, lambda _: -1), places, numbers, "max", builder)

    def element(index: Coordinates) -> Scalar:
        winner = winners[index[0], 0]
        return choose(winner >= 0, updates[as_index(maximum(winner, 0), places.size), index[1]], data[index])

    return define(data.shape, data.dtype, element)


def _averaged(data: Tensor, places: Tensor, updates: Tensor, builder: Builder) -> Tensor:
    """Unlike Div and ReduceMean, it rounds integers down."""
    wide = FLOAT64 if is_float(data.dtype) else UINT64 if data.dtype.kind == "u" else INT64
    totals = _combined(convert(data, wide), places, convert(updates, wide), "add", builder)
    own, added = (define((rows, 1), INT64, lambda _: 1) for rows in (data.shape[0], places.size))
    counts = convert(_combined(own, places, added, "add", builder), wide)

    def mean(total: Scalar, count: Scalar) -> Scalar:
        return total / count - cast(apply("fmod", total, count) < 0, wide) if wide == INT64 else total / count

    return elementwise(mean, totals, counts)


def _combined(data: Tensor, places: Tensor, updates: Tensor, reduction: str, builder: Builder) -> Tensor:
    """The result has at least 32 bits, as atomics do. Narrowed again, an integer is what wrapping would have given."""
    if data.dtype == BOOL and reduction == "add":
        reduction = "max"
    dtype = compute_type(data.dtype) if compute_type(data.dtype).itemsize >= INT32.itemsize else INT32
    result = builder.copy(convert(data, dtype))
    builder.launch(
        "scatter.cuh",
        f"scatter_rows<{_OPERATIONS[reduction]}>",
        [Pointer(result, written=True), Elements(places), Elements(convert(updates, dtype)), *updates.shape],
        blocks=ceil_div(updates.size, _THREADS),
        threads=_THREADS,
    )
    return result


def inverse_permutation(permutation: Tensor, builder: Builder) -> Tensor:
    """For a vector that is not empty, and holds each of its own positions once."""
    result = builder.empty(permutation.shape, permutation.dtype)
    builder.launch(
        "scatter.cuh",
        "invert_permutation",
        [Pointer(result, read=False, written=True), Elements(permutation), permutation.size],
        blocks=ceil_div(permutation.size, _THREADS),
        threads=_THREADS,
    )
    return result
