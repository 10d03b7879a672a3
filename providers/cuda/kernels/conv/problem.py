"""The one description of a convolution, which every candidate is given."""

import math
from dataclasses import dataclass

import onnx_ir as ir

from onnx_gpu.operators.shapes import aligned_at_axis
from onnx_gpu.operators.sizes import Shape
from onnx_gpu.operators.windows import Window
from onnx_gpu.providers.cuda.sizes.polynomial import plain
from onnx_gpu.providers.cuda.values.scalars import Scalar
from onnx_gpu.providers.cuda.values.tensor import Tensor
from onnx_gpu.providers.cuda.values.views import elementwise, reshape


@dataclass(frozen=True, eq=False)
class Convolution:
    """With ONNX's order of axes. In memory, every candidate wants the channels last."""

    node: ir.Node
    x: Tensor
    w: Tensor
    bias: Tensor | None
    window: Window
    groups: int = 1
    transposed: bool = False
    zero_points: tuple[Tensor, Tensor] | None = None  # of 8-bit codes: one for `x`, and one or each channel's for `w`

    @property
    def shape(self) -> Shape:
        return (
            self.x.shape[0],
            self.w.shape[1] * self.groups if self.transposed else self.w.shape[0],
            *self.window.output,
        )

    @property
    def is_tiled(self) -> bool:
        """Whether it has one group of floats, whose windows lie side by side with no gap, overlap or padding."""
        window = self.window
        is_dense = all(step == 1 or size == 1 for step, size in zip(window.dilations, window.kernel, strict=True))
        is_unpadded = all(plain(pad) == 0 for pad in (*window.pads_before, *window.pads_after))
        return (
            self.groups == 1 and not self.zero_points and window.kernel == window.strides and is_dense and is_unpadded
        )

    @property
    def is_pointwise(self) -> bool:
        return self.is_tiled and not self.transposed and math.prod(self.window.kernel) == 1

    def plus_bias(self, result: Tensor) -> Tensor:
        bias = self.bias and reshape(self.bias, aligned_at_axis(self.bias.shape, self.x.rank, 1))
        return elementwise(Scalar.__add__, result, bias) if bias else result
