"""Pools. A window is a box, so most reduce it one axis at a time."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from onnx_gpu.operators.indexing import unpooled_shape
from onnx_gpu.operators.inputs import listed_or_none
from onnx_gpu.operators.normalization import spatial_axes
from onnx_gpu.operators.windows import Window, WindowAttributes, sliding_window
from onnx_gpu.providers.cpu.arrays import Array, along, check_indices
from onnx_gpu.providers.cpu.ops.reductions import lowest_value, max_over, mean_over, sum_over
from onnx_gpu.providers.cpu.registry import operators, widens
from onnx_gpu.providers.cpu.windows import padded, taps

# numpy reduces a short axis slowly, so up to this many taps are combined as whole arrays.
_MAX_UNROLLED_TAPS = 16


@operators.register("MaxPool")
@widens
def max_pool(
    x: Array, *, attributes: WindowAttributes, storage_order: int = 0, output_dtypes: Sequence[np.dtype[Any] | None]
) -> tuple[Array, ...]:
    window = sliding_window(x.shape[2:], attributes)
    surrounded = padded(x, window, lowest_value(x.dtype))
    maxima = _pooled(np.maximum, surrounded, window)
    if len(output_dtypes) == 1 or output_dtypes[1] is None:
        return (maxima,)
    return maxima, _offsets_of_maxima(x.shape, surrounded, maxima, window, storage_order)


def _offsets_of_maxima(
    shape: tuple[int, ...], surrounded: Array, maxima: Array, window: Window, storage_order: int
) -> Array:
    plane = math.prod(shape[2:])
    numbered = np.arange(plane).reshape(shape[2:], order="F" if storage_order else "C")
    offsets, values = taps(padded(numbered, window, -1), window), taps(surrounded, window)
    found = np.full(maxima.shape, -1, np.int64)
    for tap in np.ndindex(window.kernel):
        value = values[:, :, *tap]
        np.copyto(found, offsets[tap], where=(found < 0) & ((value == maxima) | (value != value)))
    planes = np.arange(shape[0] * shape[1]).reshape(*shape[:2], *[1] * len(window.kernel))
    return np.where(found < 0, -1, found + planes * plane)


@operators.register("AveragePool")
@widens
def average_pool(x: Array, *, attributes: WindowAttributes, count_include_pad: int = 0) -> Array:
    window = sliding_window(x.shape[2:], attributes)
    counts = [_taps_counted(window, axis, size, count_include_pad) for axis, size in enumerate(x.shape[2:])]
    divisors = np.maximum(functools.reduce(np.multiply.outer, counts), 1).astype(x.dtype)
    return np.asarray(_pooled(np.add, padded(x, window), window) / divisors)


def _taps_counted(window: Window, axis: int, size: int, count_include_pad: int) -> Array:
    before, after = window.pads_before[axis], window.pads_after[axis]
    starts = np.arange(window.output[axis]) * window.strides[axis] - before
    positions = starts[:, None] + np.arange(window.kernel[axis]) * window.dilations[axis]
    first, end = (-before, size + after) if count_include_pad else (0, size)
    return np.asarray(((positions >= first) & (positions < end)).sum(1))


@operators.register("LpPool")
@widens
def lp_pool(x: Array, *, attributes: WindowAttributes, p: float) -> Array:
    window = sliding_window(x.shape[2:], attributes)
    return np.asarray(_pooled(np.add, padded(_powers(x, p), window), window) ** (1 / p))


@operators.register("GlobalAveragePool")
@widens
def global_average_pool(x: Array) -> Array:
    return mean_over(x, spatial_axes(x.shape))


@operators.register("GlobalMaxPool")
@widens
def global_max_pool(x: Array) -> Array:
    return max_over(x, spatial_axes(x.shape))


@operators.register("GlobalLpPool")
@widens
def global_lp_pool(x: Array, *, p: float) -> Array:
    return np.asarray(sum_over(_powers(x, p), spatial_axes(x.shape)) ** (1 / p))


@operators.register("MaxUnpool")
def max_unpool(x: Array, indices: Array, output_shape: Array | None = None, *, attributes: WindowAttributes) -> Array:
    shape = unpooled_shape(x.shape, indices.shape, listed_or_none(output_shape), attributes)
    result = np.zeros(math.prod(shape), x.dtype)
    check_indices(indices, result.size)
    result[indices.ravel()] = x.ravel()
    return result.reshape(shape)


def _pooled(combine: np.ufunc, surrounded: Array, window: Window) -> Array:
    if 0 in window.output:
        return np.empty((*surrounded.shape[:2], *window.output), surrounded.dtype)
    result = surrounded
    axes = zip(window.kernel, window.strides, window.dilations, window.output, strict=True)
    for axis, (kernel, stride, dilation, output) in enumerate(axes, 2):
        spans = sliding_window_view(result, (kernel - 1) * dilation + 1, axis)
        windows = spans[along(axis, slice(0, output * stride, stride))][..., ::dilation]
        if kernel > _MAX_UNROLLED_TAPS:
            result = combine.reduce(windows, -1)
        else:
            result = functools.reduce(combine, (windows[..., tap] for tap in range(kernel)))
    return result


def _powers(x: Array, p: float) -> Array:
    if p <= 0:
        raise ValueError(f"p must be positive, not {p}")
    return np.asarray(np.abs(x) ** p)
