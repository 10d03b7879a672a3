"""Pads an input and views it as the windows of a convolution or a pool."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from onnx_gpu.operators.windows import Window
from onnx_gpu.providers.cpu.arrays import Array


def padded_sizes(spatial: tuple[int, ...], window: Window) -> tuple[int, ...]:
    """Large enough for every window, the overhang of `ceil_mode` included."""
    axes = zip(spatial, window.pads_before, window.output, window.strides, window.kernel, window.dilations, strict=True)
    return tuple(
        max(before + size, (output - 1) * stride + (kernel - 1) * dilation + 1)
        for size, before, output, stride, kernel, dilation in axes
    )


def interior(spatial: tuple[int, ...], window: Window) -> tuple[Any, ...]:
    """The subscript of the input within its padded form."""
    return (..., *(slice(before, before + size) for before, size in zip(window.pads_before, spatial, strict=True)))


def padded(x: Array, window: Window, fill: Any = 0) -> Array:
    """The last axes of `x` are the spatial ones."""
    rank = len(window.kernel)
    sizes = padded_sizes(x.shape[-rank:], window)
    if sizes == x.shape[-rank:]:
        return x
    result = np.full((*x.shape[:-rank], *sizes), fill, x.dtype)
    result[interior(x.shape[-rank:], window)] = x
    return result


def taps(x: Array, window: Window) -> Array:
    """A view of a padded array with shape (*leading axes, *kernel, *output)."""
    return as_strided(x, *_taps_layout(x.shape, x.strides, window), writeable=False)


def tap_viewer(like: Array, window: Window) -> Callable[[Array], Array]:
    """`taps(padded(x, window), window)` for any `x` with the shape and type of `like`, over contiguous memory."""
    rank, dtype = len(window.kernel), like.dtype
    spatial = like.shape[-rank:]
    shape = (*like.shape[:-rank], *padded_sizes(spatial, window))
    steps = [dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    view_shape, view_strides = _taps_layout(shape, steps, window)
    if shape == like.shape:
        return lambda x: np.ndarray(view_shape, dtype, np.ascontiguousarray(x), 0, view_strides)
    inside = interior(spatial, window)

    def view(x: Array) -> Array:
        surrounded = np.zeros(shape, dtype)
        surrounded[inside] = x
        return np.ndarray(view_shape, dtype, surrounded, 0, view_strides)

    return view


def _taps_layout(
    shape: Sequence[int], strides: Sequence[int], window: Window
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    rank = len(window.kernel)
    steps = strides[-rank:]
    return (*shape[:-rank], *window.kernel, *window.output), (
        *strides[:-rank],
        *(step * dilation for step, dilation in zip(steps, window.dilations, strict=True)),
        *(step * stride for step, stride in zip(steps, window.strides, strict=True)),
    )
