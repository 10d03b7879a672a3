"""Which elements Slice and Range take."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from onnx_gpu.operators.shapes import normalize_axes
from onnx_gpu.operators.sizes import Real, Size, ceil_div


class AxisSlice(NamedTuple):
    """Elements `start`, `start + step`, and so on: `length` of them, all within the axis."""

    start: Size
    length: Size
    step: Size


def slice_axes(
    shape: Sequence[Size],
    starts: Sequence[Size],
    ends: Sequence[Size],
    axes: Sequence[Size] | None,
    steps: Sequence[Size] | None,
) -> list[AxisSlice]:
    """One slice for every axis of `shape`."""
    axes = range(len(starts)) if axes is None else axes
    steps = [1] * len(starts) if steps is None else steps
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise ValueError("starts, ends, axes and steps must have one length")
    slices = [AxisSlice(0, size, 1) for size in shape]
    for axis, start, end, step in zip(normalize_axes(axes, len(shape)), starts, ends, steps, strict=True):
        slices[axis] = _slice_axis(shape[axis], start, end, step)
    return slices


def _slice_axis(size: Size, start: Size, end: Size, step: Size) -> AxisSlice:
    if step == 0:
        raise ValueError("a step cannot be 0")
    start, end = (bound + size if bound < 0 else bound for bound in (start, end))
    if step > 0:
        start, end = _clamp(start, 0, size), _clamp(end, 0, size)
    else:  # unlike in Python, a start before the axis still takes its first element
        start, end = _clamp(start, 0, size - 1), _clamp(end, -1, size - 1)
    distance = end - start if step > 0 else start - end
    if size == 0 or distance <= 0:
        return AxisSlice(0, 0, 1)
    if abs(step) > 1 and distance <= abs(step):  # a step may be as large as an int64, which no index should be
        return AxisSlice(start, 1, 1)
    return AxisSlice(start, ceil_div(distance, abs(step)), step)


def _clamp(position: Size, lowest: Size, highest: Size) -> Size:
    return lowest if position < lowest else highest if position > highest else position


def range_length(start: Size | Real, limit: Size | Real, delta: Size | Real, is_float: bool) -> Size:
    if delta == 0:
        raise ValueError("delta cannot be 0")
    if is_float:
        return max(math.ceil((limit - start) / delta), 0)
    distance = limit - start if delta > 0 else start - limit
    return ceil_div(distance, abs(delta)) if distance > 0 else 0
