"""Convolutions by our own GEMM kernel, which gathers the patches as it goes."""

import math
from collections.abc import Callable, Sequence

from onnx_gpu.operators.windows import Window
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.kernels.gemm.simt import simt_gemm
from onnx_gpu.providers.cuda.sizes.division import divide, ravel, unravel
from onnx_gpu.providers.cuda.sizes.polynomial import Index, plain
from onnx_gpu.providers.cuda.values.reductions import reduce_window
from onnx_gpu.providers.cuda.values.scalars import Scalar, all_of, choose, within
from onnx_gpu.providers.cuda.values.tensor import Coordinates, Tensor, define


def implicit_gemm_conv(
    result: Tensor,
    x: Tensor,
    w: Tensor,
    window: Window,
    groups: int,
    builder: Builder,
    multiply: Callable[[Tensor, Tensor, Builder], Tensor] = simt_gemm,
    padding: Scalar | int = 0,
) -> None:
    builder.materialize(x)
    builder.materialize(w)
    inputs, outputs = x.shape[1] // groups, result.shape[1] // groups  # channels of one group
    places, taps = (x.shape[0], *window.output), (*window.kernel, inputs)

    def patch(index: Coordinates) -> Scalar:
        group, (image, *place), (*tap, channel) = index[0], unravel(index[1], places), unravel(index[2], taps)
        steps = zip(place, window.strides, _shifts(window, tap), strict=True)
        sources = [at * stride + shift for at, stride, shift in steps]
        return choose(
            all_of(list(map(within, sources, x.shape[2:]))), x[(image, group * inputs + channel, *sources)], padding
        )

    def weight(index: Coordinates) -> Scalar:
        group, (*tap, channel), output = index[0], unravel(index[1], taps), index[2]
        return w[(group * outputs + output, channel, *tap)]

    patches = define((groups, math.prod(places), math.prod(taps)), x.dtype, patch)
    product = multiply(patches, define((groups, math.prod(taps), outputs), w.dtype, weight), builder)

    def element(index: Coordinates) -> Scalar:
        group, output = unravel(index[1], (groups, outputs))
        return product[group, ravel((index[0], *index[2:]), places), output]

    result.define(element)


def transposed_gemm_conv(result: Tensor, x: Tensor, w: Tensor, window: Window, groups: int, builder: Builder) -> None:
    """A transposed convolution: each input pixel times every tap, and then the sum of what lands on each output.

    Gathering patches instead would multiply the weights by zeros between the pixels, which is NaN for an infinite one.
    """
    builder.materialize(x)
    builder.materialize(w)
    inputs, outputs = x.shape[1] // groups, w.shape[1]  # channels of one group
    places, columns = (x.shape[0], *x.shape[2:]), (*window.kernel, outputs)

    def pixel(index: Coordinates) -> Scalar:
        image, *place = unravel(index[1], places)
        return x[(image, index[0] * inputs + index[2], *place)]

    def weight(index: Coordinates) -> Scalar:
        *tap, output = unravel(index[2], columns)
        return w[(index[0] * inputs + index[1], output, *tap)]

    pixels = define((groups, math.prod(places), inputs), x.dtype, pixel)
    products = simt_gemm(pixels, define((groups, inputs, math.prod(columns)), w.dtype, weight), builder)

    def element(index: Coordinates) -> Scalar:
        group, output = unravel(index[1], (groups, outputs))

        def term(tap: Coordinates) -> Scalar:
            steps = zip(index[2:], window.strides, _shifts(window, tap), strict=True)
            sources, missed = zip(*(divide(at - shift, stride) for at, stride, shift in steps), strict=True)
            lands = all_of([*map(within, sources, x.shape[2:]), *(within(each, 1) for each in missed)])
            row, column = ravel((index[0], *sources), places), ravel((*tap, output), columns)
            return choose(lands, products[group, row, column], 0)

        return reduce_window(window.kernel, "add", term)

    result.define(element)


def _shifts(window: Window, tap: Sequence[Index]) -> list[Index]:
    """How far a tap lies from the place of its window, along each axis."""
    axes = zip(tap, window.dilations, window.pads_before, strict=True)
    return [offset * dilation - plain(before) for offset, dilation, before in axes]
