"""Products and convolutions in the QDQ form, whose operands are both dequantised, as products of the codes."""

import math
from typing import NamedTuple

import numpy as np

from onnx_gpu.ir.quantized_weights import LARGE_QUANTIZED_WEIGHT
from onnx_gpu.providers.cuda.kernels.gemm.gemv import ROWS_AT_ONCE
from onnx_gpu.providers.cuda.values.contraction import rounded_product
from onnx_gpu.providers.cuda.values.dequantized import Quantized, quantized_input_behind, quantized_weight_behind
from onnx_gpu.providers.cuda.values.element_types import FLOAT32, INT8, INT32, UINT8, DType, highest
from onnx_gpu.providers.cuda.values.scalars import Scalar, cast
from onnx_gpu.providers.cuda.values.tensor import Coordinates, Tensor, define, from_array
from onnx_gpu.providers.cuda.values.views import reshape

_LONGEST_EXACT_SUM = highest(INT32) // 255**2


class CodeOperands(NamedTuple):
    """`x` has one scale, and `w` one in all or for each of the result's columns."""

    x: Quantized
    w: Quantized

    @classmethod
    def behind(cls, x: Tensor, w: Tensor, column_axis: int) -> "CodeOperands | None":
        weights = quantized_weight_behind(w)
        if weights is None or weights.grain.block_size or weights.grain.axis not in (None, column_axis):
            return None
        given = quantized_input_behind(x)
        if given is None or not all(each.codes.dtype in (INT8, UINT8) for each in (given, weights)):
            return None
        return cls(given, weights) if w.size <= _LONGEST_EXACT_SUM * w.shape[column_axis] else None

    @property
    def zero_points(self) -> tuple[Tensor, Tensor]:
        x_zero, w_zero = (each.zero_point or from_array(np.zeros((), each.codes.dtype)) for each in self)
        return x_zero, reshape(w_zero, [w_zero.size])

    def scaled(self, sums: Tensor, column_axis: int, dtype: DType) -> Tensor:
        steps = reshape(self.w.scale, [self.w.scale.size])

        def element(index: Coordinates) -> Scalar:
            return rounded_product(cast(sums[index], FLOAT32), self.x.scale[()] * steps[[index[column_axis]]])

        return define(sums.shape, dtype, element)


def is_gemv(x: Tensor, w: Tensor) -> bool:
    """A fixed few rows would leave tiles empty and the card idle, and only have to read the packed weights once."""
    rows = math.prod(x.shape[:-1])
    return isinstance(rows, int) and rows <= ROWS_AT_ONCE and bool(w.size >= LARGE_QUANTIZED_WEIGHT)
