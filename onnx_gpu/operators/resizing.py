"""The output size and the scale of each axis that Resize changes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from onnx_gpu.operators.inputs import HostArray, listed_or_none
from onnx_gpu.operators.shapes import checked_shape, normalize_axes
from onnx_gpu.operators.sizes import Real, Size

# A scale with a larger denominator is taken for the float32 nearest to some decimal, not for an exact fraction.
_EXACT_DENOMINATOR = 64
_EXACT_IN_FLOAT32 = (1 << 24) // _EXACT_DENOMINATOR  # for a size times such a fraction

_AsFloat: TypeAlias = Callable[[Size | Real, Any], Real]  # rounds a number to a type of float


class ResizeAttributes(NamedTuple):
    mode: str
    coordinate_transformation_mode: str
    nearest_mode: str
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    extrapolation_value: float = 0.0
    antialias: int = 0
    axes: Sequence[int] | None = None
    keep_aspect_ratio_policy: str = "stretch"

    @property
    def crops(self) -> bool:
        """Only then is `roi` read."""
        return self.coordinate_transformation_mode == "tf_crop_and_resize"


@dataclass(frozen=True, eq=False)
class ResizedAxis:
    """`scale` is None where the output size was given: it is then `output / size`. `roi` is (start, end)."""

    axis: int
    size: Size
    output: Size
    scale: Real | None
    roi: tuple[Real, Real] = (0.0, 1.0)


def _as_float(number: float, dtype: Any) -> float:
    return float(dtype(number))


def resized_axes(
    shape: Sequence[Size], inputs: Sequence[HostArray | None], how: ResizeAttributes, as_float: _AsFloat = _as_float
) -> list[ResizedAxis]:
    if how.mode not in ("nearest", "linear", "cubic"):
        raise ValueError(f"mode cannot be {how.mode!r}")
    roi, scales, sizes = map(listed_or_none, inputs)
    axes = normalize_axes(how.axes, len(shape)) if how.axes else range(len(shape))
    if bool(scales) == bool(sizes):
        raise ValueError("exactly one of scales and sizes must be given")
    if len(scales or sizes or ()) != len(axes):
        raise ValueError(f"scales or sizes must have {len(axes)} values")
    if how.crops and roi and len(roi) != 2 * len(axes):
        raise ValueError(f"roi must have {2 * len(axes)} values")
    rois = [(roi[at], roi[at + len(axes)]) if how.crops and roi else (0.0, 1.0) for at in range(len(axes))]
    given = [shape[axis] for axis in axes]
    targets: list[tuple[Size, Real | None]]
    if scales:
        if not all(0 < scale < math.inf for scale in scales):
            raise ValueError(f"scales must be positive, not {list(scales)}")
        targets = [(_scaled(size, scale, as_float), scale) for size, scale in zip(given, scales, strict=True)]
    else:
        targets = _targets_for_sizes(given, checked_shape(sizes or ()), how.keep_aspect_ratio_policy, as_float)
    resized = [
        ResizedAxis(axis, size, *target, region)
        for axis, size, target, region in zip(axes, given, targets, rois, strict=True)
    ]
    if any(each.size == 0 and each.output != 0 for each in resized):
        raise ValueError("cannot resize an empty axis to one with elements")
    return [each for each in resized if each.scale not in (None, 1) or each.roi != (0, 1) or each.output != each.size]


def _scaled(size: Size, scale: Real, as_float: _AsFloat) -> Size:
    if isinstance(scale, float) and (exact := Fraction(scale)).denominator <= _EXACT_DENOMINATOR:
        return size * exact.numerator // exact.denominator
    # In float32, so that 10 * 0.7 is 7, as in onnxruntime.
    scaled = as_float(as_float(size, np.float32) * as_float(scale, np.float32), np.float32)
    if not isinstance(scale, float) and scaled >= _EXACT_IN_FLOAT32 and (scale * _EXACT_DENOMINATOR).is_integer():
        return math.floor(as_float(size, np.float64) * scale)
    return math.floor(scaled)


def _targets_for_sizes(
    inputs: Sequence[Size], sizes: Sequence[Size], policy: str, as_float: _AsFloat
) -> list[tuple[Size, Real | None]]:
    if policy == "stretch":
        return [(size, None) for size in sizes]
    if policy not in ("not_larger", "not_smaller"):
        raise ValueError(f"keep_aspect_ratio_policy cannot be {policy!r}")
    given = [as_float(size, np.float64) for size in inputs]
    ratios = [as_float(wanted, np.float64) / size for wanted, size in zip(sizes, given, strict=True)]
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    return [(math.floor(scale * size + 0.5), scale) for size in given]
