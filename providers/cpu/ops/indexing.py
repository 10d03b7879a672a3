"""Gathers and scatters."""

from collections.abc import Sequence

import numpy as np

from onnx_gpu.operators import indexing, shapes
from onnx_gpu.providers.cpu.arrays import Array, along, check_indices, is_integer, subscript, widened
from onnx_gpu.providers.cpu.registry import operators

_COMBINE: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


@operators.register("Gather")
def gather(data: Array, indices: Array, *, axis: int) -> Array:
    axis = shapes.normalize_axis(axis, data.ndim)
    check_indices(indices, data.shape[axis])
    if indices.ndim == 0:
        return np.asarray(data[along(axis, indices.item())])
    # `take` is the quicker, but first copies all of an array that is not contiguous.
    return data.take(indices, axis) if data.flags.c_contiguous and data.size else data[along(axis, indices)]


@operators.register("GatherElements")
def gather_elements(data: Array, indices: Array, *, axis: int) -> Array:
    return data[_element_coordinates(data, indices, axis)]


@operators.register("GatherND")
def gather_nd(data: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    shape = shapes.gather_nd_shape(data.shape, indices.shape, batch_dims)
    batches = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    coordinates = _tuple_coordinates(indices, data.shape[batch_dims:])
    gathered = data[subscript((*batches, *coordinates))]
    return gathered if coordinates else np.broadcast_to(gathered, shape)


@operators.register("ScatterElements")
def scatter_elements(data: Array, indices: Array, updates: Array, *, axis: int, reduction: str = "none") -> Array:
    indexing.check_updates(updates.shape, indices.shape)
    return _scattered(data, _element_coordinates(data, indices, axis), updates, reduction)


@operators.register("ScatterND")
def scatter_nd(data: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    depth = indexing.scatter_nd_depth(data.shape, indices.shape, updates.shape)
    if depth == 0:  # each index names the whole tensor, as it would the only element of a new axis
        return _scattered(data[None], (np.zeros(indices.shape[:-1], np.intp),), updates, reduction)[0, ...]
    return _scattered(data, _tuple_coordinates(indices, data.shape), updates, reduction)


def _element_coordinates(data: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    axis = indexing.element_axis(data.shape, indices.shape, axis)
    check_indices(indices, data.shape[axis])
    own = np.indices(indices.shape, sparse=True)
    return (*own[:axis], indices, *own[axis + 1 :])


def _tuple_coordinates(indices: Array, sizes: Sequence[int]) -> tuple[Array, ...]:
    coordinates = tuple(indices[..., axis] for axis in range(indices.shape[-1]))
    for coordinate, size in zip(coordinates, sizes, strict=False):
        check_indices(coordinate, size)
    return coordinates


def _scattered(data: Array, coordinates: tuple[Array, ...], updates: Array, reduction: str) -> Array:
    indexing.check_reduction(reduction)
    if reduction == "none":
        result = data.copy()
        result[subscript(coordinates)] = updates
        return result
    if reduction == "mean":
        return _scattered_mean(data, coordinates, updates)
    if data.dtype.kind == "O" and reduction == "mul":
        raise ValueError("strings have no product")
    result = widened(data).copy()
    _COMBINE[reduction].at(result, coordinates, widened(updates))
    return result


def _scattered_mean(data: Array, coordinates: tuple[Array, ...], updates: Array) -> Array:
    """Unlike Div and ReduceMean, it rounds integers down."""
    indexing.check_has_mean(data.dtype)
    is_whole = is_integer(data.dtype)
    totals = data.astype(f"{data.dtype.kind}8" if is_whole else np.float64)
    np.add.at(totals, coordinates, updates.astype(totals.dtype))
    counts = np.ones(data.shape[: len(coordinates)], totals.dtype)
    np.add.at(counts, coordinates, 1)
    counts = counts.reshape(shapes.aligned_at_axis(counts.shape, data.ndim, 0))
    return np.asarray(totals // counts if is_whole else totals / counts)
