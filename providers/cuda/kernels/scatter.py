"""Writes updates into a copy of a tensor, by `scatter.cuh`.

Each is restated on rows: `data` is [rows, width], `updates` is [count, width], and `places` names a row for each.
"""

import math

from onnx_gpu.operators import indexing
from onnx_gpu.operators.sizes import ceil_div
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.fusion.kernels import Elements, Pointer
from onnx_gpu.providers.cuda.kernels.sort import sorted_positions
from onnx_gpu.providers.cuda.values.element_types import (
    BOOL,
    FLOAT64,
    INT32,
    INT64,
    UINT64,
    compute_type,
    is_float,
    position_type,
)
from onnx_gpu.providers.cuda.values.scalars import (
    Scalar,
    apply,
    as_index,
    cast,
    choose,
    maximum,
    value_of,
)
from onnx_gpu.providers.cuda.values.tensor import Coordinates, Tensor, define
from onnx_gpu.providers.cuda.values.views import convert, elementwise, reshape

_THREADS = 256

# The structs of `scatter.cuh`.
_OPERATIONS = {"add": "ScatterAdd", "mul": "ScatterMultiply", "max": "ScatterMaximum", "min": "ScatterMinimum"}


def scatter(data: Tensor, depth: int, places: Tensor, updates: Tensor, reduction: str, builder: Builder) -> Tensor:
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
    rows = Pointer(result, written=True, at_most=updates.size)
    function, arguments = "scatter_rows", [Elements(places), Elements(convert(updates, dtype))]
    if builder.choices.is_deterministic and is_float(dtype):
        order = sorted_positions(reshape(places, (1, places.size, 1)), places.size, builder)
        function, arguments = "scatter_rows_in_order", [Elements(reshape(order, [places.size])), *arguments]
    builder.launch(
        "scatter.cuh",
        f"{function}<{_OPERATIONS[reduction]}>",
        [rows, *arguments, *updates.shape],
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
