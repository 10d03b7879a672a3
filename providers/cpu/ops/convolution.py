"""Conv and ConvTranspose, as matrix products."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from onnx_gpu.operators.windows import Window, WindowAttributes, convolution_window
from onnx_gpu.providers.cpu.arrays import Array, along, blocks
from onnx_gpu.providers.cpu.registry import Kernel, fresh, operators, specializes, widens
from onnx_gpu.providers.cpu.windows import padded_sizes, tap_viewer

# An im2col matrix is made in blocks of about this size. The second is for where copying it is most of the work.
_COLUMN_ELEMENTS = 1 << 18
_CACHED_COLUMN_ELEMENTS = 1 << 17


@operators.register("Conv")
@widens
@specializes
@fresh
def conv(x: Array, w: Array, bias: Array | None = None, *, attributes: WindowAttributes) -> Kernel:
    window = convolution_window(x.shape, w.shape, None if bias is None else bias.shape, attributes)
    convolve = convolver(x, w, window, attributes.group)
    return lambda x, w, bias=None: _add_bias(convolve(x, w), bias)


def convolver(x: Array, w: Array, window: Window, group: int) -> Callable[[Array, Array], Array]:
    """A function of an input and weights like these, which have one element type. It pads with 0."""
    batch, outputs, positions = x.shape[0], w.shape[0], math.prod(window.output)
    shape = (batch, outputs, *window.output)
    if x.size == 0 or w.size == 0 or positions == 0:
        return lambda x, w: np.zeros(shape, x.dtype)
    patches_of, grouped = tap_viewer(x, window), (group, outputs // group, w[0].size)
    column_elements = batch * group * w[0].size * positions
    multiply: Callable[[Array, Array], Array]
    if math.prod(window.kernel) == 1 or column_elements <= _CACHED_COLUMN_ELEMENTS:
        multiply = _all_at_once
    elif w.shape[1] == 1 and group > 1:
        multiply = functools.partial(_depthwise, window=window, padded=padded_sizes(x.shape[2:], window))
    else:
        multiply = functools.partial(_by_blocks_of_rows, window=window)
    return lambda x, w: multiply(patches_of(x), np.ascontiguousarray(w).reshape(grouped)).reshape(shape)


def _all_at_once(patches: Array, weights: Array) -> Array:
    """im2col. Here and below, `weights` has shape (groups, outputs of a group, depth)."""
    group, _, depth = weights.shape
    result: Array = weights @ np.ascontiguousarray(patches).reshape(len(patches), group, depth, -1)
    return result


def _by_blocks_of_rows(patches: Array, weights: Array, window: Window) -> Array:
    group, _, depth = weights.shape
    row_length = math.prod(window.output[1:])
    result = np.empty((len(patches), *weights.shape[:2], window.output[0] * row_length), weights.dtype)
    most_elements = max(_COLUMN_ELEMENTS, 2 * weights.size)  # BLAS copies the weights again for each block
    for image, target in zip(patches, result, strict=True):
        for rows in blocks(window.output[0], most_elements // (group * depth * row_length)):
            columns = np.ascontiguousarray(image[along(1 + len(window.kernel), rows)]).reshape(group, depth, -1)
            np.matmul(weights, columns, out=target[..., rows.start * row_length : rows.stop * row_length])
    return result


def _depthwise(patches: Array, weights: Array, window: Window, padded: tuple[int, ...]) -> Array:
    """im2col for groups of one channel, where copying the columns costs as much as multiplying them.

    Hence blocks that stay in the cache, and long copies: with unit strides a tap reads one run of the padded plane, and
    the outputs that this adds between the rows are dropped.
    """
    if set(window.strides) != {1}:
        result = np.empty((len(patches), *weights.shape[:2], math.prod(window.output)), weights.dtype)
        _multiply_by_channels(weights, patches, result)
        return result
    plane = (window.output[0], *padded[1:])
    run = int(np.ravel_multi_index([size - 1 for size in window.output], plane)) + 1
    leading = 2 + len(window.kernel)
    runs = as_strided(patches, (*patches.shape[:leading], run), (*patches.strides[:leading], patches.itemsize))
    result = np.empty((len(patches), *weights.shape[:2], math.prod(plane)), weights.dtype)
    _multiply_by_channels(weights, runs, result[..., :run])
    return np.ascontiguousarray(result.reshape(*result.shape[:3], *plane)[:, :, :, *map(slice, window.output)])


def _multiply_by_channels(weights: Array, patches: Array, out: Array) -> None:
    depth, length = weights.shape[2], out.shape[3]
    for image, target in zip(patches, out, strict=True):
        for channels in blocks(len(weights), _CACHED_COLUMN_ELEMENTS // (depth * length)):
            columns = np.ascontiguousarray(image[channels]).reshape(-1, depth, length)
            np.matmul(weights[channels], columns, out=target[channels])


@operators.register("ConvTranspose")
@widens
@fresh
def conv_transpose(x: Array, w: Array, bias: Array | None = None, *, attributes: WindowAttributes) -> Array:
    window = convolution_window(x.shape, w.shape, None if bias is None else bias.shape, attributes, transposed=True)
    group, kernel, spatial = attributes.group, window.kernel, x.shape[2:]
    result = np.zeros((x.shape[0], w.shape[1] * group, *window.output), x.dtype)
    if x.size and w.size:
        weights = w.reshape(group, w.shape[0] // group, -1).mT
        landings = [(tap, *_landing(window, spatial, tap)) for tap in np.ndindex(kernel)]
        for image, target in zip(x, result, strict=True):
            products = np.matmul(weights, np.ascontiguousarray(image).reshape(group, weights.shape[2], -1))
            products = products.reshape(-1, *kernel, *spatial)
            for tap, sources, targets in landings:
                target[:, *targets] += products[:, *tap, *sources]
    return _add_bias(result, bias)


def _landing(window: Window, spatial: Sequence[int], tap: Sequence[int]) -> tuple[list[slice], list[slice]]:
    """The inputs whose products with one tap fall within the output, and where they fall."""
    sources, targets = [], []
    for axis, stride in enumerate(window.strides):
        offset = tap[axis] * window.dilations[axis] - window.pads_before[axis]
        first = max(-(offset // stride), 0)
        count = max(min((window.output[axis] - 1 - offset) // stride + 1, spatial[axis]) - first, 0)
        sources.append(slice(first, first + count))
        targets.append(slice(first * stride + offset, (first + count) * stride + offset, stride))
    return sources, targets


def _add_bias(result: Array, bias: Array | None) -> Array:
    """In place."""
    if bias is not None:
        result += bias.reshape(len(bias), *(1,) * (result.ndim - 2))
    return result
