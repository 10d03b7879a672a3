"""Chooses how a convolution runs, always with channels last.

Those that are plain products go to cuBLASLt, depthwise ones are formulas, and the rest go to cuDNN. Where no library
will do, it is an implicit GEMM.
"""

import dataclasses
import math
from collections.abc import Sequence

import onnx_ir as ir

from onnx_gpu.operators.shapes import aligned_at_axis
from onnx_gpu.operators.sizes import Shape, Size
from onnx_gpu.operators.windows import Window, sliding_window
from onnx_gpu.providers.cuda.choices import LIBRARY_EPILOGUE
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.kernels.conv.channel_padding import (
    ChannelPadded,
    Fill,
    output_width,
    padded_form,
    padded_input,
    padded_parameter,
    trimmed,
)
from onnx_gpu.providers.cuda.kernels.conv.depthwise import convolve_depthwise
from onnx_gpu.providers.cuda.kernels.conv.implicit_gemm import implicit_gemm_conv, transposed_gemm_conv
from onnx_gpu.providers.cuda.kernels.gemm.lazy import libraries_have
from onnx_gpu.providers.cuda.libraries.calls import ConvCall, GemmCall, PointwiseCall
from onnx_gpu.providers.cuda.sizes.division import divide, ravel, unravel
from onnx_gpu.providers.cuda.sizes.polynomial import Index, plain
from onnx_gpu.providers.cuda.values.element_types import FLOAT64
from onnx_gpu.providers.cuda.values.memory import channels_last
from onnx_gpu.providers.cuda.values.scalars import Scalar
from onnx_gpu.providers.cuda.values.tensor import Coordinates, Tensor, define
from onnx_gpu.providers.cuda.values.views import elementwise, reshape, transpose

_MAX_LIBRARY_RANK = 5
_MAX_COLOURS = 4


def convolve(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    window: Window,
    groups: int,
    builder: Builder,
    node: ir.Node,
    transposed: bool = False,
) -> Tensor:
    result = Tensor((x.shape[0], w.shape[1] * groups if transposed else w.shape[0], *window.output), x.dtype)
    pads_after = _backward_padding(window) if transposed else window.pads_after
    is_allowed = all(builder.choices.allows(node, each.name) for each in (ConvCall, GemmCall))
    suits_library = libraries_have(x.dtype, builder) and x.dtype != FLOAT64 and x.rank <= _MAX_LIBRARY_RANK
    is_tiled = groups == 1 and _tiles_its_input(window) and math.prod(window.kernel) > 1
    if result.is_empty or x.is_empty or w.is_empty:
        result.define(lambda _: 0)
    elif groups > 1 and not transposed and w.shape[1] == 1:
        return convolve_depthwise(x, w, bias, window, groups, builder)
    elif not is_allowed or not suits_library or pads_after is None:
        (transposed_gemm_conv if transposed else implicit_gemm_conv)(result, x, w, window, groups, builder)
    elif is_tiled and transposed and bias is not None:
        _spread_tiles(result, x, w, window, builder, node)
    elif is_tiled and not transposed and _is_an_image(x, w):
        return _convolve_tiles(x, w, bias, window, builder, node)
    else:
        fused_bias, bias = (
            (bias, None) if builder.choices.allows(node, LIBRARY_EPILOGUE) and not transposed else (None, bias)
        )
        window = dataclasses.replace(window, pads_after=pads_after)
        result = _library_convolution(result, x, w, fused_bias, window, groups, transposed, builder, node)
    if bias is None:
        return result
    return elementwise(Scalar.__add__, result, reshape(bias, aligned_at_axis(bias.shape, result.rank, 1)))


def _library_convolution(
    result: Tensor,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    window: Window,
    groups: int,
    transposed: bool,
    builder: Builder,
    node: ir.Node,
) -> Tensor:
    order, channels = channels_last(x.rank), result.shape[1]
    is_pointwise = groups == 1 and not transposed and _tiles_its_input(window) and math.prod(window.kernel) == 1
    input_axis, output_axis = (0, 1) if transposed else (1, 0)
    if groups == 1 and isinstance(w.shape[input_axis], int) and isinstance(outputs := w.shape[output_axis], int):
        padding: dict[int, tuple[int, Fill]] = {}
        x, fill = padded_input(x, w, input_axis, is_pointwise, builder)
        if fill:
            padding[input_axis] = int(x.shape[1]), fill
        if (width := output_width(outputs, x.dtype, builder)) > outputs:
            result = ChannelPadded((x.shape[0], width, *window.output), x.dtype)
            padding[output_axis] = width, Fill.COPIES
            bias = bias and padded_parameter(bias, {0: padding[output_axis]}, [0], builder)
        w = padded_parameter(w, padding, order, builder)

    lacking = (1,) * (x.rank == 3)  # cuDNN wants at least two spatial axes

    def with_height(shape: Sequence[Size]) -> tuple[Index, ...]:
        return tuple(map(plain, (*shape[:2], *lacking, *shape[2:])))

    result.call = (PointwiseCall if is_pointwise else ConvCall)(
        (node,),
        builder.library_buffer(x, order),
        builder.library_buffer(w, order),
        with_height(x.shape),
        with_height(w.shape),
        with_height(result.shape),
        pads_before=(0,) * len(lacking) + tuple(map(plain, window.pads_before)),
        pads_after=(0,) * len(lacking) + tuple(map(plain, window.pads_after)),
        strides=lacking + window.strides,
        dilations=lacking + window.dilations,
        groups=groups,
        transposed=transposed,
        allow_tf32=builder.target.allow_tf32,
        max_workspace_bytes=builder.max_workspace_bytes,
        bias=None if bias is None else builder.library_buffer(bias),
    )
    return trimmed(result, channels) if isinstance(result, ChannelPadded) else result


def _tiles_its_input(window: Window) -> bool:
    """Whether the windows lie side by side, with no gap, overlap or padding."""
    is_dense = all(dilation == 1 or size == 1 for dilation, size in zip(window.dilations, window.kernel, strict=True))
    is_unpadded = all(plain(pad) == 0 for pad in (*window.pads_before, *window.pads_after))
    return window.kernel == window.strides and is_dense and is_unpadded


def _is_an_image(x: Tensor, w: Tensor) -> bool:
    """Whether it has only a few channels, and needs a kernel before a library can read it."""
    needs_a_kernel = x.view.buffer.kind == "external" if x.view else x.is_lazy and not padded_form(x)
    return needs_a_kernel and w.shape[1] <= _MAX_COLOURS


def _convolve_tiles(
    x: Tensor, w: Tensor, bias: Tensor | None, window: Window, builder: Builder, node: ir.Node
) -> Tensor:
    """A patch embedding. The kernel that would make the image channels-last makes each tile one pixel instead."""
    depth = math.prod(w.shape[1:])

    def element(index: Coordinates) -> Scalar:
        channel, *taps = unravel(index[1], w.shape[1:])
        places = (at * stride + tap for at, stride, tap in zip(index[2:], window.strides, taps, strict=True))
        return x[(index[0], channel, *places)]

    tiles = define((x.shape[0], depth, *window.output), x.dtype, element)
    return _convolve_pointwise(tiles, reshape(w, (w.shape[0], depth)), bias, builder, node)


def _spread_tiles(result: Tensor, x: Tensor, w: Tensor, window: Window, builder: Builder, node: ir.Node) -> None:
    """A transposed convolution as a product that gives each pixel's tile. The kernel that adds the bias places it."""
    tile_shape = *window.kernel, w.shape[1]
    by_tap = builder.dense(transpose(w, [*range(2, w.rank), 1, 0]))
    tiles = _convolve_pointwise(x, reshape(by_tap, (math.prod(tile_shape), w.shape[0])), None, builder, node)

    def element(index: Coordinates) -> Scalar:
        places, taps = zip(*map(divide, index[2:], window.strides), strict=True)
        return tiles[(index[0], ravel((*taps, index[1]), tile_shape), *places)]

    result.define(element)


def _convolve_pointwise(x: Tensor, matrix: Tensor, bias: Tensor | None, builder: Builder, node: ir.Node) -> Tensor:
    ones = (1,) * (x.rank - 2)
    return convolve(
        x, reshape(matrix, (*matrix.shape, *ones)), bias, sliding_window(x.shape[2:], ones), 1, builder, node
    )


def _backward_padding(window: Window) -> Shape | None:
    """The end padding of a convolution whose gradient this transposed one is, or None if there is no such.

    A convolution ignores what is left of its input after its last stride, so several fit. Even padding has the most
    engines.
    """
    pads = []
    for before, net, stride in zip(window.pads_before, window.pads_after, window.strides, strict=True):
        after = before if 0 <= before - net < stride else max(net, 0)
        if after - net >= stride:
            return None
        pads.append(after)
    return tuple(pads)
