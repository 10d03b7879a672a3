"""Pads an input and views it as the windows of a convolution or a pool."""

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
    rank = len(window.kernel)
    steps = x.strides[-rank:]
    strides = (
        *x.strides[:-rank],
        *(step * dilation for step, dilation in zip(steps, window.dilations, strict=True)),
        *(step * stride for step, stride in zip(steps, window.strides, strict=True)),
    )
    return as_strided(x, (*x.shape[:-rank], *window.kernel, *window.output), strides, writeable=False)
