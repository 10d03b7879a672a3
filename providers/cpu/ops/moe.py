"""GroupedMatMul, the product of a mixture of experts (MoE): each token chooses the matrices that multiply it."""

import numpy as np

from onnx_gpu.operators.attention import grouped_matmul_shape
from onnx_gpu.operators.inputs import shapes_of
from onnx_gpu.providers.cpu.arrays import Array, check_unsigned_indices
from onnx_gpu.providers.cpu.registry import operators, widens


@operators.register("GroupedMatMul")
@widens
def grouped_matmul(x: Array, weights: Array, groups: Array, bias: Array | None = None, *, transB: int) -> Array:
    y = np.empty(grouped_matmul_shape(x.shape, weights.shape, groups.shape, shapes_of(bias)[0], transB), x.dtype)
    check_unsigned_indices(groups, len(weights))
    for group in np.unique(groups):
        tokens, choices = np.nonzero(groups == group)
        y[tokens, choices] = x[tokens] @ (weights[group].T if transB else weights[group])
    return y if bias is None else y + bias[groups]
