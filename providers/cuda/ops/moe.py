"""GroupedMatMul, the product of a mixture of experts (MoE): each token chooses the matrices that multiply it."""

import onnx_ir as ir

from onnx_gpu.operators.attention import grouped_matmul_shape
from onnx_gpu.operators.inputs import shapes_of
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.kernels.gemm.grouped import GroupedGemm, multiply_grouped
from onnx_gpu.providers.cuda.ops.indexing import position_on_axis
from onnx_gpu.providers.cuda.registry import operators
from onnx_gpu.providers.cuda.values.element_types import INT32
from onnx_gpu.providers.cuda.values.scalars import Scalar, as_index, value_of
from onnx_gpu.providers.cuda.values.tensor import Coordinates, Tensor, define
from onnx_gpu.providers.cuda.values.views import swap_last_axes


@operators.register("GroupedMatMul")
def grouped_matmul(
    x: Tensor,
    weights: Tensor,
    indices: Tensor,
    bias: Tensor | None = None,
    *,
    transB: int,
    builder: Builder,
    node: ir.Node,
) -> Tensor:
    shape = grouped_matmul_shape(x.shape, weights.shape, indices.shape, shapes_of(bias)[0], transB)
    group_count = weights.shape[0]

    def checked(index: Coordinates) -> Scalar:
        return value_of(position_on_axis(indices[index], group_count, node, from_end=False), INT32)

    groups = builder.dense(define(indices.shape, INT32, checked))
    weights = swap_last_axes(weights) if transB else weights
    if x.is_empty or weights.is_empty or groups.is_empty:
        product = define(shape, x.dtype, lambda _: 0)
    else:
        product = multiply_grouped(GroupedGemm(x, weights, groups, node), builder)

    def element(index: Coordinates) -> Scalar:
        return product[index] + bias[as_index(groups[index[:2]], group_count), index[2]] if bias else product[index]

    return define(shape, x.dtype, element)
