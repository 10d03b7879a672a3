"""Small things that operators do with their inputs."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from onnx_gpu.operators.failures import index_out_of_range

Array: TypeAlias = NDArray[Any]

HALF_TYPES = (np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16))  # they compute in float32

# A few float32 arrays of this many elements fit a core's second-level cache together.
CACHED_ELEMENTS = 1 << 15

_MAX_UNCHECKED_BYTES = 1 << 28


def is_integer(dtype: np.dtype[Any]) -> bool:
    """Unlike `dtype.kind`, this knows the 4- and 2-bit types."""
    return dtype.kind in "iu" or (dtype.kind == "V" and "int" in dtype.name)


def zero_of(dtype: np.dtype[Any]) -> Array:
    return np.array("", object) if dtype.kind == "O" else np.zeros((), dtype)


def to_precision_of(dtype: np.dtype[Any], array: Array) -> Array:
    """A value with several readers, rounded so that all see one number. One that overflows keeps its size."""
    rounded = array.astype(dtype).astype(np.float32)
    np.copyto(rounded, array, where=np.isinf(rounded))
    return rounded


def widened(array: Array) -> Array:
    return array.astype(np.float32) if array.dtype in HALF_TYPES else array


def check_indices(indices: Array, size: int) -> None:
    if indices.size == 1 and -size <= indices.item() < size:  # shape arithmetic has many, and a reduction is slow
        return
    if indices.size and (indices.min() < -size or indices.max() >= size):
        raise index_out_of_range(int(indices[(indices < -size) | (indices >= size)][0]), size)


def check_unsigned_indices(indices: Array, size: int, name: str = "index") -> None:
    """For indices that do not count from the end when negative."""
    if (wrong := indices[(indices < 0) | (indices >= size)]).size:
        raise IndexError(f"{name} {wrong[0]} is out of range [0, {size - 1}]")


def along(axis: int, index: Any) -> tuple[Any, ...]:
    """A subscript that applies `index` to one axis, which must not be negative."""
    return (*[slice(None)] * axis, index, ...)


def pieces(axis: int, lengths: Sequence[int]) -> list[tuple[Any, ...]]:
    """The subscripts of consecutive pieces."""
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [along(axis, slice(start, end)) for start, end in bounds]


def subscript(indices: Iterable[Any]) -> tuple[Any, ...]:
    """One index for each leading axis. The result of applying it is an array even if it has rank 0."""
    return (*indices, ...)


def blocks(count: int, length: int) -> Iterator[slice]:
    """Slices that cover `range(count)`, each of `length` or at least one."""
    length = max(length, 1)
    return (slice(start, min(start + length, count)) for start in range(0, count, length))


def check_room(sizes: Sequence[int], dtype: np.dtype[Any]) -> None:
    """Fail now if that many elements cannot be had. A view fails only when read, and `np.repeat` can overflow."""
    if (nbytes := math.prod(sizes) * dtype.itemsize) > _MAX_UNCHECKED_BYTES:
        np.empty(nbytes, np.uint8)


class ArrayStorage:
    """The `Storage` of sequences and control flow. What it cuts are views."""

    def on_host(self, value: Any) -> Any:
        return value

    for_many_reads = on_host

    def split(self, x: Array, lengths: Sequence[int], axis: int) -> list[Array]:
        return [x[part] for part in pieces(axis, lengths)]

    def unstack(self, x: Array, positions: range, axis: int) -> Iterator[Array]:
        slices = np.moveaxis(x, axis, 0)
        return (slices[position, ...] for position in positions)

    def join(self, parts: Sequence[Array], shape: tuple[int, ...], axis: int) -> Array:
        if not (filled := [part for part in parts if part.size]):
            return np.empty(shape, parts[0].dtype)
        return np.stack(filled, axis) if filled[0].ndim < len(shape) else np.concatenate(filled, axis)
