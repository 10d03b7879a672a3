"""Reading an image between its pixels: GridSample, its AffineGrid, and DeformConv. Also Col2Im."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_gpu.operators.inputs import HostArray, listed, shapes_of
from onnx_gpu.operators.sampling import (
    FAR_OUTSIDE,
    GRID_CUBIC_COEFFICIENT,
    affine_grid_shape,
    col2im_window,
    deformable_window,
    grid_sample_mode,
    grid_sample_shape,
)
from onnx_gpu.operators.shapes import aligned_at_axis
from onnx_gpu.operators.sizes import Size
from onnx_gpu.operators.windows import WindowAttributes
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.kernels.reductions import reduce_window
from onnx_gpu.providers.cuda.ops.matrices import matmul
from onnx_gpu.providers.cuda.ops.resize import filter_weight
from onnx_gpu.providers.cuda.registry import operators
from onnx_gpu.providers.cuda.sizes.division import divide, floor_divide, ravel, unravel
from onnx_gpu.providers.cuda.sizes.polynomial import Index, plain
from onnx_gpu.providers.cuda.values.element_types import INT64, compute_type
from onnx_gpu.providers.cuda.values.scalars import (
    Scalar,
    all_of,
    apply,
    as_index,
    at_least,
    cast,
    choose,
    clamp,
    combine_all,
    maximum,
    minimum,
    select,
    value_of,
    within,
)
from onnx_gpu.providers.cuda.values.tensor import Coordinates, Tensor, define
from onnx_gpu.providers.cuda.values.views import convert, elementwise, reshape, widened

_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}  # along each axis


@dataclass(frozen=True)
class _Sampler:
    mode: str
    padding_mode: str
    align_corners: int = 0

    def sample(self, x: Tensor, plane: Coordinates, places: Sequence[Scalar]) -> Scalar:
        """The image and channel `plane` at `places`, which count pixels and may hold any value."""
        places = [select(place > -FAR_OUTSIDE, minimum(place, FAR_OUTSIDE), -FAR_OUTSIDE) for place in places]
        wholes = [apply("round" if self.mode == "nearest" else "floor", place) for place in places]
        first_step = -1 if self.mode == "cubic" else 0

        def pixel(tap: Coordinates) -> Scalar:
            wanted = [cast(whole, INT64) + value_of(at + first_step) for whole, at in zip(wholes, tap, strict=True)]
            axes = list(zip(wanted, x.shape[2:], strict=True))
            value = x[(*plane, *(self._inside(position, size) for position, size in axes))]
            if self.padding_mode != "zeros":
                return value
            return select(all_of([(position >= 0) & (position < size) for position, size in axes]), value, 0)

        if self.mode == "nearest":
            return pixel((0,) * len(places))
        real = np.promote_types(compute_type(x.dtype), places[0].dtype)

        def term(tap: Coordinates) -> Scalar:
            weights = [self._weight(place - whole, at) for place, whole, at in zip(places, wholes, tap, strict=True)]
            return cast(pixel(tap), real) * cast(combine_all("multiply", weights), real)

        return cast(reduce_window([_TAPS[self.mode]] * len(places), "add", term), compute_type(x.dtype))

    def _weight(self, fraction: Scalar, tap: Index) -> Scalar:
        if self.mode == "linear":
            return select(at_least(tap, 1), fraction, 1 - fraction)
        return filter_weight(abs(fraction - value_of(tap - 1, fraction.dtype)), "cubic", GRID_CUBIC_COEFFICIENT)

    def _inside(self, position: Scalar, size: Size) -> Index:
        if self.padding_mode != "reflection":
            return as_index(clamp(position, 0, size - 1), size)
        # The mirror runs through the centre of the outermost pixel if corners are aligned, or else along its edge.
        gap = 0 if self.align_corners else 1
        period = maximum(value_of(2 * (size - 1 + gap)), 1)
        wrapped = apply("fmod", select(position < 0, -position - gap, position), period)
        return as_index(select(wrapped < size, wrapped, period - wrapped - gap), size)


@operators.register("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int, mode: str, padding_mode: str, builder: Builder
) -> Tensor:
    sampler = _Sampler(grid_sample_mode(mode, padding_mode), padding_mode, align_corners)
    shape = grid_sample_shape(x.shape, grid.shape)
    if x.is_empty:
        return define(shape, x.dtype, lambda _: 0)
    builder.materialize(x)

    def element(index: Coordinates) -> Scalar:
        places = []
        for axis, size in enumerate(x.shape[2:]):
            unit = grid[(index[0], *index[2:], x.rank - 3 - axis)]  # the grid lists the innermost axis first
            places.append((unit + 1) / 2 * (size - 1) if align_corners else ((unit + 1) * size - 1) / 2)
        return sampler.sample(x, index[:2], places)

    return define(shape, x.dtype, element)


@operators.register("AffineGrid", host=["size"])
def affine_grid(theta: Tensor, size: HostArray, *, align_corners: int) -> Tensor:
    shape, real = affine_grid_shape(theta.shape, listed(size)), compute_type(theta.dtype)

    def coordinate(at: Index, count: Size) -> Scalar:
        """From -1 to 1. The numerator is exact."""
        if not align_corners:
            return value_of(2 * at + 1 - count, real) / value_of(count, real)
        gaps = maximum(value_of(count - 1, real), 1)
        return (value_of(2 * at, real) - gaps) / gaps

    def element(index: Coordinates) -> Scalar:
        point = list(map(coordinate, index[1:-1], shape[1:-1]))[::-1]
        terms = [theta[index[0], index[-1], axis] * value for axis, value in enumerate(point)]
        return combine_all("add", terms) + theta[index[0], index[-1], len(point)]

    return define(shape, theta.dtype, element)


@operators.register("DeformConv")
def deform_conv(
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    attributes: WindowAttributes,
    offset_group: int,
    builder: Builder,
    node: ir.Node,
) -> Tensor:
    window, group = deformable_window(shapes_of(x, w, offset, bias, mask), offset_group, attributes), attributes.group
    (batch, channels), rank, taps, real = x.shape[:2], x.rank - 2, math.prod(window.kernel), compute_type(x.dtype)
    builder.materialize(x)

    def sample(index: Coordinates) -> Scalar:
        image, channel, tap, *place = index
        shift = floor_divide(channel, channels // offset_group) * taps + tap
        places = []
        for axis, in_kernel in enumerate(unravel(tap, window.kernel)):
            regular = place[axis] * window.strides[axis] + in_kernel * window.dilations[axis] - window.pads_before[axis]
            places.append(value_of(regular, real) + offset[(image, shift * rank + axis, *place)])
        value = _Sampler("linear", "zeros").sample(x, (image, channel), places)
        return value if mask is None else value * mask[(image, shift, *place)]

    samples = define((batch, channels, taps, *window.output), real, (lambda _: 0) if x.is_empty else sample)
    depth = channels // group * taps
    columns = reshape(builder.dense(samples), (batch, group, depth, math.prod(window.output)))
    product = matmul(reshape(widened(w), (group, w.shape[0] // group, depth)), columns, builder=builder, node=node)
    y = reshape(product, (batch, w.shape[0], *window.output))
    if bias is not None:
        y = elementwise(Scalar.__add__, y, reshape(bias, aligned_at_axis(bias.shape, y.rank, 1)))
    return convert(y, x.dtype)


@operators.register("Col2Im", host=["image_shape", "block_shape"])
def col2im(columns: Tensor, image_shape: HostArray, block_shape: HostArray, *, attributes: WindowAttributes) -> Tensor:
    """Each pixel gathers from the blocks that cover it, so no two threads add to one place."""
    image = listed(image_shape)
    window = col2im_window(columns.shape, image, list(map(int, listed(block_shape))), attributes)
    taps = math.prod(window.kernel)

    def term(index: Coordinates, tap: Coordinates) -> Scalar:
        block, conditions = [], []
        for axis, (at, offset) in enumerate(zip(index[2:], tap, strict=True)):
            start = at + plain(window.pads_before[axis]) - offset * window.dilations[axis]
            place, missed = divide(start, window.strides[axis])
            block.append(place)
            conditions += [within(place, window.output[axis]), within(missed, 1)]
        value = columns[index[0], index[1] * taps + ravel(tap, window.kernel), ravel(block, window.output)]
        return choose(all_of(conditions), value, 0)

    return define(
        (columns.shape[0], columns.shape[1] // taps, *image),
        columns.dtype,
        lambda index: reduce_window(window.kernel, "add", lambda tap: term(index, tap)),
    )
