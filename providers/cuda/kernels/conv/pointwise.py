"""Convolutions whose windows do not overlap. With channels last, they are plain GEMMs."""

import math

from onnx_gpu.operators.windows import WindowAttributes, sliding_window
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.kernels.candidates import Candidate
from onnx_gpu.providers.cuda.kernels.conv.channel_padding import lazy_with_padding, padded_form
from onnx_gpu.providers.cuda.kernels.conv.problem import Convolution
from onnx_gpu.providers.cuda.kernels.gemm.problem import Gemm
from onnx_gpu.providers.cuda.kernels.gemm.select import multiply
from onnx_gpu.providers.cuda.kernels.products import Epilogue
from onnx_gpu.providers.cuda.sizes.division import divide, ravel, unravel
from onnx_gpu.providers.cuda.values.memory import View, channels_last, dense_strides
from onnx_gpu.providers.cuda.values.scalars import Scalar
from onnx_gpu.providers.cuda.values.tensor import Coordinates, LazyCall, Tensor, define, in_buffer, in_view
from onnx_gpu.providers.cuda.values.views import reshape, transpose

_MAX_COLOURS = 4


def _lazy_gemm(conv: Convolution, builder: Builder) -> LazyCall:
    """`x` may have more channels than the weights, and those are not read."""
    x, order, (n, k) = conv.x, channels_last(conv.x.rank), conv.w.shape[:2]
    pixels = math.prod((conv.shape[0], *conv.shape[2:]))
    left = in_view(View(builder.library_buffer(x, order), dense_strides((pixels, x.shape[1]))), (pixels, k))
    right = in_buffer(builder.library_buffer(conv.w, order), (k, n), (1, 0))
    epilogue = Epilogue(bias=conv.bias)
    call = multiply(
        Gemm(left, right, (), k, nodes=(conv.node,), shape=conv.shape, has_channels=True, epilogue=epilogue), builder
    ).call
    assert call is not None
    return call


def _pointwise(conv: Convolution, builder: Builder) -> Tensor:
    return lazy_with_padding(conv, _lazy_gemm, builder)


def _pixels_times(x: Tensor, matrix: Tensor, bias: Tensor | None, conv: Convolution, builder: Builder) -> Tensor:
    w = reshape(matrix, (*matrix.shape, *[1] * (x.rank - 2)))
    return _pointwise(Convolution(conv.node, x, w, bias, sliding_window(x.shape[2:], WindowAttributes())), builder)


def _patches(conv: Convolution, builder: Builder) -> Tensor:
    """A patch embedding. The kernel that would make the image channels-last makes each tile one pixel instead."""
    x, w, window = conv.x, conv.w, conv.window
    depth = math.prod(w.shape[1:])

    def element(index: Coordinates) -> Scalar:
        channel, *taps = unravel(index[1], w.shape[1:])
        places = (at * stride + tap for at, stride, tap in zip(index[2:], window.strides, taps, strict=True))
        return x[(index[0], channel, *places)]

    tiles = define((x.shape[0], depth, *window.output), x.dtype, element)
    return _pixels_times(tiles, reshape(w, (w.shape[0], depth)), conv.bias, conv, builder)


def _is_an_image(conv: Convolution, builder: Builder) -> bool:
    """Whether it has only a few channels, and needs a kernel before a library can read it."""
    x = conv.x
    needs_a_kernel = x.view.buffer.kind == "external" if x.view else x.is_lazy and not padded_form(x)
    return needs_a_kernel and conv.w.shape[1] <= _MAX_COLOURS


def _tiles(conv: Convolution, builder: Builder) -> Tensor:
    """A transposed convolution as a product that gives each pixel's tile. The kernel that adds the bias places it."""
    w, window = conv.w, conv.window
    tile_shape = *window.kernel, w.shape[1]
    by_tap = builder.dense(transpose(w, [*range(2, w.rank), 1, 0]))
    tiles = _pixels_times(conv.x, reshape(by_tap, (math.prod(tile_shape), w.shape[0])), None, conv, builder)

    def element(index: Coordinates) -> Scalar:
        places, taps = zip(*map(divide, index[2:], window.strides), strict=True)
        return tiles[(index[0], ravel((*taps, index[1]), tile_shape), *places)]

    builder.note_refusal("epilogue", "a transposed convolution takes no epilogue", conv.node)
    return conv.plus_bias(define(conv.shape, conv.x.dtype, element))


def _has_tiles(conv: Convolution) -> bool:
    return conv.is_tiled and math.prod(conv.window.kernel) > 1


POINTWISE_GEMM = Candidate[Convolution]("pointwise_gemm", lambda conv, builder: conv.is_pointwise, _pointwise)
PATCH_GEMM = Candidate[Convolution](
    "patch_gemm", lambda conv, builder: not conv.transposed and _has_tiles(conv), _patches, _is_an_image
)
TILE_GEMM = Candidate[Convolution](
    "tile_gemm", lambda conv, builder: conv.transposed and _has_tiles(conv), _tiles, lambda conv, _: bool(conv.bias)
)
