"""Reading an image between its pixels: GridSample, its AffineGrid, and DeformConv. Also Col2Im."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnx_gpu.operators.inputs import listed, shapes_of
from onnx_gpu.operators.sampling import (
    FAR_OUTSIDE,
    GRID_CUBIC_COEFFICIENT,
    affine_grid_shape,
    col2im_window,
    deformable_window,
    grid_sample_mode,
    grid_sample_shape,
)
from onnx_gpu.operators.windows import WindowAttributes
from onnx_gpu.providers.cpu.arrays import Array, zero_of
from onnx_gpu.providers.cpu.registry import operators, widens


class _Tap(NamedTuple):
    """Along one axis, one of the pixels that each sample reads."""

    indices: Array
    weights: Array
    is_inside: Array


@operators.register("GridSample")
@widens
def grid_sample(x: Array, grid: Array, *, align_corners: int, mode: str, padding_mode: str) -> Array:
    mode, shape = grid_sample_mode(mode, padding_mode), grid_sample_shape(x.shape, grid.shape)
    if mode != "nearest" and x.dtype.kind == "O":
        raise ValueError("strings can be sampled only with mode nearest")
    if x.size == 0:
        return np.full(shape, zero_of(x.dtype))
    points = grid.reshape(len(grid), math.prod(shape[2:]), grid.shape[-1])
    taps = []
    for axis, size in enumerate(x.shape[2:]):
        unit = points[..., -1 - axis]  # the grid lists the innermost axis first
        pixels = (unit + 1) / 2 * (size - 1) if align_corners else ((unit + 1) * size - 1) / 2
        taps.append(_taps(pixels, size, mode, padding_mode, align_corners))
    return _sample(x, taps).reshape(shape)


def _taps(pixels: Array, size: int, mode: str, padding_mode: str, align_corners: int) -> list[_Tap]:
    pixels = np.fmin(np.fmax(pixels, -FAR_OUTSIDE), FAR_OUTSIDE)
    whole = np.rint(pixels) if mode == "nearest" else np.floor(pixels)
    fraction, base = pixels - whole, whole.astype(np.int64)
    if mode == "nearest":
        weights = {0: np.ones_like(pixels)}
    elif mode == "linear":
        weights = {0: 1 - fraction, 1: fraction}
    else:
        weights = {step: _cubic_weight(np.abs(fraction - step)) for step in (-1, 0, 1, 2)}
    taps = []
    for step, weight in weights.items():
        wanted = base + step
        indices = _reflected(wanted, size, align_corners) if padding_mode == "reflection" else wanted.clip(0, size - 1)
        taps.append(_Tap(indices, weight, (indices == wanted) | (padding_mode != "zeros")))
    return taps


def _cubic_weight(distance: Array) -> Array:
    a = GRID_CUBIC_COEFFICIENT
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return np.where(distance <= 1, near, ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a)


def _reflected(indices: Array, size: int, align_corners: int) -> Array:
    """The mirror runs through the centre of the outermost pixel if corners are aligned, or else along its edge."""
    period = max(2 * (size - 1), 1) if align_corners else 2 * size
    wrapped = indices % period
    return np.where(wrapped < size, wrapped, period - wrapped - (not align_corners))


def _sample(x: Array, taps: Sequence[Sequence[_Tap]]) -> Array:
    """[batch, channels, samples], given taps of [batch, samples] for each spatial axis."""
    pixels = np.moveaxis(x, 1, -1).reshape(-1, x.shape[1])  # so that one index fetches all channels
    total: Array | None = None
    for corner in itertools.product(*taps):
        offsets = np.arange(len(x))[:, None]
        for tap, size in zip(corner, x.shape[2:], strict=True):
            offsets = offsets * size + tap.indices
        values = pixels.take(offsets, axis=0)
        values[~functools.reduce(np.logical_and, (tap.is_inside for tap in corner))] = zero_of(x.dtype)
        if len(taps[0]) > 1:
            values = values * functools.reduce(np.multiply, (tap.weights for tap in corner))[..., None]
        total = values if total is None else np.add(total, values, out=total)
    return np.swapaxes(np.asarray(total), 1, 2)


@operators.register("AffineGrid", host=["size"])
@widens
def affine_grid(theta: Array, size: Array, *, align_corners: int) -> Array:
    shape = affine_grid_shape(theta.shape, listed(size))
    axes = [np.linspace(-1, 1, n) if align_corners else (2 * np.arange(n) + 1) / n - 1 for n in shape[1:-1]]
    coordinates = np.meshgrid(*axes, indexing="ij")[::-1]
    points = np.stack([*coordinates, np.ones(shape[1:-1])], axis=-1).reshape(-1, shape[-1] + 1)
    return np.reshape(points @ theta.swapaxes(1, 2), shape)


@operators.register("DeformConv")
@widens
def deform_conv(
    x: Array,
    w: Array,
    offset: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    attributes: WindowAttributes,
    offset_group: int,
) -> Array:
    window, group = deformable_window(shapes_of(x, w, offset, bias, mask), offset_group, attributes), attributes.group
    rank, images, shape = x.ndim - 2, len(x) * offset_group, (len(x), len(w), *window.output)
    tap_count, places = math.prod(window.kernel), math.prod(window.output)
    if x.size == 0 or places == 0:
        y = np.zeros(shape, x.dtype)
    else:
        in_kernel, in_output = (np.indices(sizes).reshape(rank, -1) for sizes in (window.kernel, window.output))
        shifts = offset.reshape(images, tap_count, rank, places)
        taps = []
        for axis, size in enumerate(x.shape[2:]):
            regular = in_kernel[axis, :, None] * window.dilations[axis] + in_output[axis] * window.strides[axis]
            pixels = (regular - window.pads_before[axis]).astype(x.dtype) + shifts[:, :, axis]
            taps.append(_taps(pixels.reshape(images, -1), size, "linear", "zeros", align_corners=0))
        columns = _sample(x.reshape(images, -1, *x.shape[2:]), taps)
        if mask is not None:
            columns = columns * mask.reshape(images, 1, -1)
        y = (w.reshape(group, len(w) // group, -1) @ columns.reshape(len(x), group, -1, places)).reshape(shape)
    return y if bias is None else y + bias.reshape(-1, *[1] * rank)


@operators.register("Col2Im", host=["image_shape", "block_shape"])
@widens
def col2im(columns: Array, image_shape: Array, block_shape: Array, *, attributes: WindowAttributes) -> Array:
    image = listed(image_shape)
    window = col2im_window(columns.shape, image, listed(block_shape), attributes)
    tap_count = math.prod(window.kernel)
    blocks = columns.reshape(len(columns), columns.shape[1] // tap_count, tap_count, *window.output)
    padded_sizes = map(sum, zip(window.pads_before, image, window.pads_after, strict=True))
    padded = np.full((*blocks.shape[:2], *padded_sizes), zero_of(columns.dtype))
    for index, tap in enumerate(np.ndindex(*window.kernel)):
        axes = zip(tap, window.dilations, window.strides, window.output, strict=True)
        places = [slice(at * gap, at * gap + count * stride, stride) for at, gap, stride, count in axes]
        padded[:, :, *places] += blocks[:, :, index]
    return padded[:, :, *(slice(start, start + size) for start, size in zip(window.pads_before, image, strict=True))]
