"""Operators that choose elements by their values."""

import numpy as np

from onnx_gpu.operators import indexing, shapes
from onnx_gpu.operators.inputs import only_element
from onnx_gpu.providers.cpu.arrays import Array, along, widened, zero_of
from onnx_gpu.providers.cpu.registry import operators


@operators.register("TopK")
def top_k(x: Array, k: Array, *, axis: int, largest: int = 1, sorted: int = 1) -> tuple[Array, Array]:
    """Always sorted. NaN ranks highest, and the lower index wins a tie."""
    axis = shapes.normalize_axis(axis, x.ndim)
    count = only_element(k, "k")
    indexing.check_top_k(count, x.shape[axis])
    keys = _ascending_keys(np.moveaxis(widened(x), axis, -1))
    indices = np.moveaxis(_smallest(~keys if largest else keys, count), -1, axis)
    return np.take_along_axis(x, indices, axis), indices


def _ascending_keys(x: Array) -> Array:
    """Integers in the order of the values, so that `~` reverses it, for NaN and the most negative integer too."""
    if x.dtype.kind != "f":
        return x
    limits = np.iinfo(f"i{x.itemsize}")
    magnitude = np.abs(x).view(limits.dtype)
    return np.where(np.isnan(x), limits.max, np.where(x < 0, -magnitude, magnitude))


def _smallest(keys: Array, count: int) -> Array:
    """The positions of the `count` smallest keys of each row, in stable order."""
    if count == 0 or keys.size == 0 or 4 * count >= keys.shape[-1]:
        return keys.argsort(-1, kind="stable")[..., :count]
    bound = np.partition(keys, count - 1, -1)[..., count - 1 : count]
    below, at_bound = keys < bound, keys == bound
    room = count - np.count_nonzero(below, -1, keepdims=True)
    chosen = np.nonzero(below | (at_bound & (at_bound.cumsum(-1) <= room)))[-1].reshape(*keys.shape[:-1], count)
    return np.take_along_axis(chosen, np.take_along_axis(keys, chosen, -1).argsort(-1, kind="stable"), -1)


@operators.register("NonZero")
def non_zero(x: Array) -> Array:
    is_set = x != zero_of(x.dtype)
    return np.array(np.nonzero(is_set)) if x.ndim else np.empty((0, int(is_set)), np.int64)


@operators.register("Compress")
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    indexing.check_compress_condition(condition.shape)
    x, axis = _flat_unless_given(x, axis)
    return np.asarray(x[along(axis, np.flatnonzero(condition[: x.shape[axis]]))])


@operators.register("Unique")
def unique(x: Array, *, sorted: int, axis: int | None = None) -> tuple[Array, Array, Array, Array]:
    x, axis = _flat_unless_given(x, axis)
    items = np.moveaxis(widened(x), axis, 0)
    items = items.reshape(shapes.flattened(items.shape, 1))
    # By rank among all elements, since numpy can compare neither slices of strings nor slices that hold NaN.
    ranks: Array = np.unique(items, return_inverse=True)[1].reshape(items.shape)
    if ranks.shape[1] <= 1:
        ranks = ranks.sum(1)
    _, first, inverse, counts = np.unique(ranks, return_index=True, return_inverse=True, return_counts=True, axis=0)
    if not sorted:
        order = first.argsort()
        first, inverse, counts = first[order], order.argsort()[inverse], counts[order]
    return x[along(axis, first)], first, inverse.ravel(), counts


def _flat_unless_given(x: Array, axis: int | None) -> tuple[Array, int]:
    return (x.ravel(), 0) if axis is None else (x, shapes.normalize_axis(axis, x.ndim))
