"""Conv and ConvTranspose."""

from collections.abc import Sequence

import onnx_ir as ir

from onnx_gpu.operators.windows import convolution_kernel, sliding_window, transposed_window
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.kernels.conv.select import convolve
from onnx_gpu.providers.cuda.registry import operators
from onnx_gpu.providers.cuda.values.tensor import Tensor


@operators.register("Conv")
def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str,
    group: int,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    builder: Builder,
    node: ir.Node,
) -> Tensor:
    kernel = convolution_kernel(x.shape, w.shape, None if bias is None else bias.shape, group, kernel_shape)
    window = sliding_window(x.shape[2:], kernel, auto_pad=auto_pad, pads=pads, strides=strides, dilations=dilations)
    return convolve(x, w, bias, window, group, builder, node)


@operators.register("ConvTranspose")
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str,
    group: int,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    builder: Builder,
    node: ir.Node,
) -> Tensor:
    bias_shape = None if bias is None else bias.shape
    window = transposed_window(
        x.shape[2:],
        convolution_kernel(x.shape, w.shape, bias_shape, group, kernel_shape, transposed=True),
        auto_pad=auto_pad,
        pads=pads,
        strides=strides,
        dilations=dilations,
        output_padding=output_padding,
        output_shape=output_shape,
    )
    return convolve(x, w, bias, window, group, builder, node, transposed=True)
