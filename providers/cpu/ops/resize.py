"""Resize, one axis at a time."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from onnx_gpu.operators import shapes
from onnx_gpu.operators.resizing import ResizeAttributes, ResizedAxis, resized_axes
from onnx_gpu.providers.cpu.arrays import Array
from onnx_gpu.providers.cpu.conversion import convert, saturated
from onnx_gpu.providers.cpu.registry import operators, widens

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda positions: np.ceil(positions - 0.5),
    "round_prefer_ceil": lambda positions: np.floor(positions + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@operators.register("Resize")
@widens
def resize(
    x: Array,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    *,
    how: ResizeAttributes,
) -> Array:
    mode, resized = how.mode, resized_axes(x.shape, (roi, scales, sizes), how)
    if mode != "nearest" and x.dtype.kind in "Ob":
        raise ValueError("strings and booleans can only be resized in nearest mode")
    outputs = {each.axis: each.output for each in resized}
    shape = [outputs.get(axis, size) for axis, size in enumerate(x.shape)]
    if 0 in shape:
        return np.empty(shape, x.dtype)
    result = x.astype(np.float64) if mode != "nearest" and x.dtype.kind in "iu" else x
    outside = np.zeros((), np.bool_)
    for each in reversed(resized):  # inner axes first: they are the slow ones to gather, and the data usually grows
        # Which neighbour is nearest can hang on the last bit, so that is computed in float32, as exporters do.
        real = np.float32 if mode == "nearest" else float
        positions = _source_positions(each, how.coordinate_transformation_mode, real)
        if mode == "nearest":
            result = result.take(_nearest(positions, each, how.nearest_mode), each.axis, mode="clip")
        else:
            result = _weighted_sum(result, each.axis, *_filter(positions, each, how))
        if how.crops:
            outside = outside | _on_axis((positions < 0) | (positions > each.size - 1), each.axis, x.ndim)
    if result.dtype != x.dtype:
        # Rounded first, so that the noise in a sum of weights does not truncate a flat area to the integer below.
        result = saturated(result.round(6 if mode == "linear" and not how.antialias else 0), x.dtype)
    return np.where(outside, convert(np.array(how.extrapolation_value), x.dtype), result) if outside.any() else result


def _scale(axis: ResizedAxis) -> float:
    return float(axis.output / axis.size) if axis.scale is None else axis.scale


def _source_positions(axis: ResizedAxis, transformation: str, real: type[Any]) -> Array:
    """Where in the input each output element lies."""
    index: Array = np.arange(axis.output, dtype=real)
    scale, size, output = _scale(axis), int(axis.size), int(axis.output)
    match transformation:
        case "half_pixel":
            return (index + 0.5) / scale - 0.5
        case "half_pixel_symmetric":
            return size / 2 * (1 - output / (scale * size)) + (index + 0.5) / scale - 0.5
        case "pytorch_half_pixel":
            return (index + 0.5) / scale - 0.5 if output > 1 else index
        case "tf_half_pixel_for_nn":
            return (index + 0.5) / scale
        case "asymmetric":
            return index / scale
        case "align_corners":
            return index * (size - 1) / (output - 1) if output > 1 else index
        case "tf_crop_and_resize":
            start, end = float(axis.roi[0]), float(axis.roi[1])
            if output == 1:
                return index + (start + end) / 2 * (size - 1)
            return start * (size - 1) + index * (end - start) * (size - 1) / (output - 1)
    raise ValueError(f"coordinate_transformation_mode cannot be {transformation!r}")


def _nearest(positions: Array, axis: ResizedAxis, nearest_mode: str) -> Array:
    if nearest_mode == "simple":
        nearest_mode = "ceil" if _scale(axis) < 1 else "floor"
    if nearest_mode not in _ROUNDINGS:
        raise ValueError(f"nearest_mode cannot be {nearest_mode!r}")
    return _ROUNDINGS[nearest_mode](positions).astype(np.intp)


def _filter(positions: Array, axis: ResizedAxis, how: ResizeAttributes) -> tuple[Array, Array]:
    """The input index and the weight of each tap of each output, as (taps, outputs). Indices may lie outside."""
    cubic_a, stretch = how.cubic_coeff_a, max(1 / _scale(axis), 1) if how.antialias else 1
    reach = math.ceil((1 if how.mode == "linear" else 2) * stretch)
    indices = np.floor(positions).astype(np.intp) + np.arange(1 - reach, reach + 1)[:, None]
    distance = np.abs(indices - positions) / stretch
    if how.mode == "linear":
        weights = np.maximum(1 - distance, 0)
    else:
        near = ((cubic_a + 2) * distance - (cubic_a + 3)) * distance**2 + 1
        far = (((distance - 5) * distance + 8) * distance - 4) * cubic_a
        weights = np.where(distance <= 1, near, np.where(distance < 2, far, 0))
    if how.exclude_outside:
        weights = np.where((indices < 0) | (indices >= axis.size), 0, weights)
    totals = weights.sum(0)
    return indices, weights / np.where(totals == 0, 1, totals)


def _weighted_sum(x: Array, axis: int, indices: Array, weights: Array) -> Array:
    terms = (
        x.take(index, axis, mode="clip") * _on_axis(weight.astype(x.dtype), axis, x.ndim)
        for index, weight in zip(indices, weights, strict=True)
    )
    total: Array = next(terms)
    for term in terms:
        total += term
    return total


def _on_axis(values: Array, axis: int, rank: int) -> Array:
    return values.reshape(shapes.aligned_at_axis(values.shape, rank, axis))
