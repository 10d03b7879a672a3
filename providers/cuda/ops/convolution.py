"""Conv and ConvTranspose."""

import onnx_ir as ir

from onnx_gpu.operators.windows import WindowAttributes, convolution_window
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.kernels.conv.select import convolve
from onnx_gpu.providers.cuda.registry import operators
from onnx_gpu.providers.cuda.values.tensor import Tensor


@operators.register("Conv")
def conv(
    x: Tensor, w: Tensor, bias: Tensor | None = None, *, attributes: WindowAttributes, builder: Builder, node: ir.Node
) -> Tensor:
    window = convolution_window(x.shape, w.shape, None if bias is None else bias.shape, attributes)
    return convolve(x, w, bias, window, attributes.group, builder, node)


@operators.register("ConvTranspose")
def conv_transpose(
    x: Tensor, w: Tensor, bias: Tensor | None = None, *, attributes: WindowAttributes, builder: Builder, node: ir.Node
) -> Tensor:
    window = convolution_window(x.shape, w.shape, None if bias is None else bias.shape, attributes, transposed=True)
    return convolve(x, w, bias, window, attributes.group, builder, node, transposed=True)
