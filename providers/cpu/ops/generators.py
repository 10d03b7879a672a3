"""Operators that make a tensor from a few numbers. Constant is not among them: the loader has read those."""

import numpy as np

from onnx_gpu.operators import movement, shapes
from onnx_gpu.operators.inputs import listed, only_element
from onnx_gpu.operators.slices import range_length
from onnx_gpu.providers.cpu.arrays import Array
from onnx_gpu.providers.cpu.conversion import convert
from onnx_gpu.providers.cpu.registry import operators


@operators.register("ConstantOfShape")
def constant_of_shape(shape: Array, *, value: Array | None = None) -> Array:
    if value is not None and value.size != 1:
        raise ValueError(f"value must have one element, not {value.size}")
    fill = np.zeros((), np.float32) if value is None else value.reshape(())
    return np.full(shapes.checked_shape(listed(shape)), fill)


@operators.register("Range")
def range_(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    """Each element is computed from its index, so no error accumulates and `stash_type` has nothing to decide."""
    first, step = only_element(start, "start"), only_element(delta, "delta")
    length = range_length(first, only_element(limit, "limit"), step, isinstance(step, float))
    return np.asarray(first + np.arange(length) * step)


@operators.register("EyeLike")
def eye_like(x: Array, *, k: int) -> Array:
    movement.check_eye_like(x.shape)
    return np.asarray(np.arange(x.shape[1]) - np.arange(x.shape[0])[:, None] == k)


@operators.register("OneHot")
def one_hot(indices: Array, depth: Array, values: Array, *, axis: int, version: int) -> Array:
    axis = shapes.normalize_axis(axis, indices.ndim + 1)
    classes = movement.one_hot_classes(only_element(depth, "depth"), values.shape)
    hot = np.expand_dims(convert(indices, np.dtype(np.int64)), axis)
    if version >= 11:
        hot = np.where(hot < 0, hot + classes, hot)
    is_on = hot == np.arange(classes).reshape(shapes.aligned_at_axis((classes,), hot.ndim, axis))
    return np.asarray(values.take(is_on.view(np.uint8)))
