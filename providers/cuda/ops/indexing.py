"""Gathers and scatters, by indices in another tensor. A bad index fills the run's error record."""

import onnx_ir as ir

from onnx_gpu.operators import indexing
from onnx_gpu.operators.failures import index_out_of_range
from onnx_gpu.operators.indexing import element_axis
from onnx_gpu.operators.shapes import gather_nd_shape, normalize_axis
from onnx_gpu.operators.sizes import Size
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.kernels.scatter import (
    scatter,
)
from onnx_gpu.providers.cuda.registry import operators
from onnx_gpu.providers.cuda.sizes.division import ravel
from onnx_gpu.providers.cuda.sizes.polynomial import Index, plain
from onnx_gpu.providers.cuda.values.element_types import INT64
from onnx_gpu.providers.cuda.values.scalars import (
    Scalar,
    as_index,
    checked_index,
    value_of,
)
from onnx_gpu.providers.cuda.values.tensor import Coordinates, Tensor, define
from onnx_gpu.providers.cuda.values.tracing import known_element


def position_on_axis(value: Scalar, size: Size, node: ir.Node, *, from_end: bool = True) -> Index:
    if size == 0:
        raise index_out_of_range(0, size)
    return as_index(checked_index(value, size, node, from_end=from_end), size)


@operators.register("Gather")
def gather(data: Tensor, indices: Tensor, *, axis: int, node: ir.Node) -> Tensor:
    axis = normalize_axis(axis, data.rank)
    after, size = axis + indices.rank, plain(data.shape[axis])
    # One index that is known to be good only slices, so the result can be read in place.
    known = known_element(indices)
    fixed = int(known) % size if known is not None and isinstance(size, int) and -size <= int(known) < size else None

    def element(index: Coordinates) -> Scalar:
        position = position_on_axis(indices[index[axis:after]], data.shape[axis], node) if fixed is None else fixed
        return data[(*index[:axis], position, *index[after:])]

    return define((*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :]), data.dtype, element)


@operators.register("GatherElements")
def gather_elements(data: Tensor, indices: Tensor, *, axis: int, node: ir.Node) -> Tensor:
    axis = element_axis(data.shape, indices.shape, axis)

    def element(index: Coordinates) -> Scalar:
        return data[(*index[:axis], position_on_axis(indices[index], data.shape[axis], node), *index[axis + 1 :])]

    return define(indices.shape, data.dtype, element)


@operators.register("GatherND")
def gather_nd(data: Tensor, indices: Tensor, *, batch_dims: int = 0, node: ir.Node) -> Tensor:
    shape = gather_nd_shape(data.shape, indices.shape, batch_dims)
    outer = indices.rank - 1

    def element(index: Coordinates) -> Scalar:
        sizes = data.shape[batch_dims : batch_dims + int(indices.shape[-1])]
        picked = [position_on_axis(indices[(*index[:outer], axis)], size, node) for axis, size in enumerate(sizes)]
        return data[(*index[:batch_dims], *picked, *index[outer:])]

    return define(shape, data.dtype, element)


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

    return scatter(data, data.rank, define(indices.shape, INT64, place), updates, reduction, builder)


@operators.register("ScatterND")
def scatter_nd(
    data: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none", builder: Builder, node: ir.Node
) -> Tensor:
    depth = indexing.scatter_nd_depth(data.shape, indices.shape, updates.shape)
    sizes = data.shape[:depth]

    def place(index: Coordinates) -> Scalar:
        picked = [position_on_axis(indices[(*index, axis)], size, node) for axis, size in enumerate(sizes)]
        return value_of(ravel(picked, sizes))

    return scatter(data, depth, define(indices.shape[:-1], INT64, place), updates, reduction, builder)
