"""Operators that make a tensor from a few numbers. Constant is not among them: the loader has read those."""

from collections.abc import Sequence

import numpy as np

from onnx_gpu.operators.shapes import checked_shape
from onnx_gpu.operators.slices import range_length
from onnx_gpu.providers.cuda.ops.host_inputs import HostArray, listed, only_element
from onnx_gpu.providers.cuda.registry import operators
from onnx_gpu.providers.cuda.values.element_types import FLOAT64, INT64, DType, compute_type, is_float
from onnx_gpu.providers.cuda.values.scalars import as_scalar, cast, value_of
from onnx_gpu.providers.cuda.values.tensor import Tensor, define, from_host_values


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
    first, step = only_element(start, "start"), only_element(delta, "delta")
    length = range_length(first, only_element(limit, "limit"), step)
    exact = FLOAT64 if is_float(dtype) else INT64
    return define(
        [length],
        dtype,
        lambda index: cast(value_of(index[0], exact) * step + as_scalar(first, exact), compute_type(dtype)),
    )
