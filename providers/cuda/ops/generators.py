"""Operators that make a tensor from a few numbers. Constant is not among them: the loader has read those."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx_gpu.operators.inputs import HostArray, listed, only_element
from onnx_gpu.operators.movement import check_eye_like, one_hot_classes
from onnx_gpu.operators.shapes import checked_shape, normalize_axis
from onnx_gpu.operators.slices import range_length
from onnx_gpu.providers.cuda.registry import operators
from onnx_gpu.providers.cuda.sizes.dim import Dim
from onnx_gpu.providers.cuda.values.element_types import FLOAT64, INT64, DType, compute_type, is_float
from onnx_gpu.providers.cuda.values.scalars import Scalar, as_scalar, cast, equal, select, value_of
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
    if is_float(dtype) and any(isinstance(bound, Dim) for bound in bounds):
        bounds = _all_sizes_or_all_floats(bounds)
    first, end, step = bounds
    length = range_length(first, end, step)
    exact = FLOAT64 if is_float(dtype) else INT64
    return define(
        [length],
        dtype,
        lambda index: cast(value_of(index[0], exact) * step + as_scalar(first, exact), compute_type(dtype)),
    )


def _all_sizes_or_all_floats(numbers: Sequence[Any]) -> list[Any]:
    if all(isinstance(number, Dim) or number.is_integer() for number in numbers):
        return [number if isinstance(number, Dim) else int(number) for number in numbers]
    return [float(int(number)) if isinstance(number, Dim) else number for number in numbers]


@operators.register("EyeLike")
def eye_like(x: Tensor, *, k: int, output_dtypes: Sequence[DType]) -> Tensor:
    check_eye_like(x.shape)
    (result_type,) = output_dtypes
    return define(x.shape, result_type, lambda index: cast(equal(value_of(index[1] - index[0]), k), result_type))


@operators.register("OneHot", host=["depth"])
def one_hot(indices: Tensor, depth: HostArray, values: Tensor, *, axis: int, version: int) -> Tensor:
    axis = normalize_axis(axis, indices.rank + 1)
    classes = one_hot_classes(only_element(depth, "depth"), values.shape)

    def element(index: Coordinates) -> Scalar:
        hot = cast(cast(indices[(*index[:axis], *index[axis + 1 :])], indices.dtype), INT64)
        if version >= 11:
            hot = select(hot < 0, hot + classes, hot)
        return select(equal(hot, value_of(index[axis])), values[(1,)], values[(0,)])

    return define((*indices.shape[:axis], classes, *indices.shape[axis:]), values.dtype, element)
