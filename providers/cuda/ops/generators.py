"""Operators that make a tensor from a few numbers. Constant is not among them: the loader has read those."""

import math
from collections.abc import Sequence

import numpy as np

from onnx_gpu.operators.inputs import HostArray, listed, only_element
from onnx_gpu.operators.movement import check_eye_like, one_hot_classes
from onnx_gpu.operators.shapes import checked_shape, normalize_axis
from onnx_gpu.operators.sizes import Real, Size
from onnx_gpu.operators.slices import range_length
from onnx_gpu.providers.cuda.registry import operators
from onnx_gpu.providers.cuda.values.element_types import FLOAT64, INT64, DType, compute_type, is_float
from onnx_gpu.providers.cuda.values.host_floats import HostFloat, scalar_of
from onnx_gpu.providers.cuda.values.scalars import Scalar, cast, equal, select, value_of
from onnx_gpu.providers.cuda.values.tensor import Coordinates, Tensor, define, from_host_values


@operators.register("Shape")
def shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    sizes = x.shape[start:end]
    return from_host_values(np.fromiter(sizes, object, len(sizes)), INT64)


@operators.register("Size")
def size(x: Tensor) -> Tensor:
    return define((), INT64, lambda _: value_of(x.size))


@operators.register("ConstantOfShape", host=["shape"])
def constant_of_shape(shape: HostArray, *, value: HostArray | None = None) -> Tensor:
    fill = np.zeros(1, np.float32) if value is None else value
    only_element(fill, "value")
    return define(checked_shape(listed(shape)), fill.dtype, lambda _: fill.flat[0])


@operators.register("Range", host=["start", "limit", "delta"])
def range_(
    start: HostArray, limit: HostArray, delta: HostArray, *, stash_type: int = 1, output_dtypes: Sequence[DType]
) -> Tensor:
    """Each element is computed from its index, so no error accumulates and `stash_type` has nothing to decide."""
    (dtype,) = output_dtypes
    bounds = [only_element(start, "start"), only_element(limit, "limit"), only_element(delta, "delta")]
    sizes = _as_sizes(bounds) if is_float(dtype) else bounds
    first, end, step = sizes or bounds
    length = range_length(first, end, step, is_float=not sizes)
    exact = FLOAT64 if is_float(dtype) else INT64
    return define(
        [length],
        dtype,
        lambda index: cast(
            value_of(index[0], exact) * scalar_of(step, exact) + scalar_of(first, exact), compute_type(dtype)
        ),
    )


def _as_sizes(floats: Sequence[Real]) -> list[Size] | None:
    """If they are whole numbers, and some were cast from sizes, the length can be told in terms of those."""
    if not any(isinstance(each, HostFloat) for each in floats):
        return None
    sizes = [
        each.as_size() if isinstance(each, HostFloat) else int(each) if each.is_integer() else None for each in floats
    ]
    return None if any(size is None for size in sizes) else sizes


@operators.register("EyeLike")
def eye_like(x: Tensor, *, k: int, output_dtypes: Sequence[DType]) -> Tensor:
    check_eye_like(x.shape)
    (result_type,) = output_dtypes
    return define(x.shape, result_type, lambda index: cast(equal(value_of(index[1] - index[0]), k), result_type))


@operators.register("OneHot", host=["depth"])
def one_hot(indices: Tensor, depth: HostArray, values: Tensor, *, axis: int, version: int) -> Tensor:
    axis = normalize_axis(axis, indices.rank + 1)
    count = only_element(depth, "depth")
    classes = one_hot_classes(math.floor(count) if isinstance(count, HostFloat) else count, values.shape)

    def element(index: Coordinates) -> Scalar:
        hot = cast(cast(indices[(*index[:axis], *index[axis + 1 :])], indices.dtype), INT64)
        if version >= 11:
            hot = select(hot < 0, hot + classes, hot)
        return select(equal(hot, value_of(index[axis])), values[(1,)], values[(0,)])

    return define((*indices.shape[:axis], classes, *indices.shape[axis:]), values.dtype, element)
