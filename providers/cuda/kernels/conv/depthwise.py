"""Convolutions with one input channel in each group. They are formulas, which `codegen/tilings.py` makes fast."""

from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.kernels.candidates import Candidate
from onnx_gpu.providers.cuda.kernels.conv.problem import Convolution
from onnx_gpu.providers.cuda.kernels.stencils import Stencil
from onnx_gpu.providers.cuda.sizes.division import floor_divide
from onnx_gpu.providers.cuda.sizes.polynomial import plain
from onnx_gpu.providers.cuda.values.memory import channels_last
from onnx_gpu.providers.cuda.values.scalars import Reduction, Scalar, all_of, masked, within
from onnx_gpu.providers.cuda.values.tensor import Coordinates, Tensor, coordinates, in_view, new_variables


def _can_run(conv: Convolution, builder: Builder) -> bool:
    return conv.groups > 1 and not (conv.transposed or conv.zero_points) and conv.w.shape[1] == 1


def _build(conv: Convolution, builder: Builder) -> Tensor:
    x, w, bias, window = conv.x, conv.w, conv.bias, conv.window
    image = _with_adjacent_channels(x, builder)
    filters = builder.dense(w, (*range(2, w.rank), 1, 0))
    multiplier = int(w.shape[0]) // conv.groups

    def element(index: Coordinates) -> Scalar:
        (sample, channel, *place), variables = index, new_variables(window.kernel)
        taps = coordinates(variables)
        sources = [
            at * stride + tap * dilation - plain(before)
            for at, tap, stride, dilation, before in zip(
                place, taps, window.strides, window.dilations, window.pads_before, strict=True
            )
        ]
        inside = all_of([within(source, size) for source, size in zip(sources, x.shape[2:], strict=True)])
        # A masked load gives 0, which is the padding.
        term = (
            masked(inside, image[(sample, floor_divide(channel, multiplier), *sources)]) * filters[(channel, 0, *taps)]
        )
        over = tuple(variable for variable in variables if variable is not None)
        total = Reduction("add", term, over, origin=None) if over else term
        # Even a zero is added: fusion would take all that follows a bare reduction for small, and store it first.
        return total + (bias[[channel]] if bias else 0)

    result = Stencil(conv.shape, x.dtype).define(element)
    result.candidates = builder.candidates
    return result


DEPTHWISE = Candidate[Convolution]("depthwise", _can_run, _build)


def _with_adjacent_channels(x: Tensor, builder: Builder) -> Tensor:
    """`x` in memory. A slice of channels-last data, such as one without its padding, is read where it lies."""
    view = builder.view_of(x)
    if view is not None and view.strides[1] == 1:
        return in_view(view, x.shape)
    return builder.dense(x, channels_last(x.rank))
