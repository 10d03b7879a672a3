"""Operators that crop a tensor, or surround it with new elements."""

from collections.abc import Sequence

from onnx_gpu.operators.inputs import HostArray, listed, listed_or_none
from onnx_gpu.operators.layouts import PaddedAxis, centering_pads, check_pad_value, padded_axes
from onnx_gpu.providers.cuda.registry import operators
from onnx_gpu.providers.cuda.sizes.division import remainder
from onnx_gpu.providers.cuda.sizes.polynomial import Index, plain
from onnx_gpu.providers.cuda.values.scalars import Number, Scalar, all_of, as_index, choose, clamp, value_of, within
from onnx_gpu.providers.cuda.values.tensor import Coordinates, Tensor, define
from onnx_gpu.providers.cuda.values.views import as_single


@operators.register("Pad", host=["pads", "axes"])
def pad(x: Tensor, pads: HostArray, value: Tensor | None = None, axes: HostArray | None = None, *, mode: str) -> Tensor:
    plan = padded_axes(x.shape, listed(pads), listed_or_none(axes), mode)
    if mode == "constant":
        check_pad_value(0 if value is None else value.size)
        return _surrounded(x, plan, 0 if value is None or value.is_empty else as_single(value, "constant_value"))
    return define(
        [axis.output for axis in plan],
        x.dtype,
        lambda index: x[[_repeated(at, axis, mode) + axis.start for at, axis in zip(index, plan, strict=True)]],
    )


@operators.register("CenterCropPad", host=["shape"])
def center_crop_pad(x: Tensor, shape: HostArray, *, axes: Sequence[int] | None = None) -> Tensor:
    return _surrounded(x, padded_axes(x.shape, centering_pads(x.shape, listed(shape), axes), None, "constant"), 0)


def _surrounded(x: Tensor, plan: Sequence[PaddedAxis], fill: Number) -> Tensor:
    def element(index: Coordinates) -> Scalar:
        pairs = list(zip(index, plan, strict=True))
        is_inside = all_of([within(at - axis.before, axis.length) for at, axis in pairs])
        return choose(is_inside, x[[at - axis.before + axis.start for at, axis in pairs]], fill)

    return define([axis.output for axis in plan], x.dtype, element)


def _repeated(at: Index, axis: PaddedAxis, mode: str) -> Index:
    """Which of the kept elements the output has at `at`."""
    if plain(axis.before) == 0 and plain(axis.after) == 0:
        return at
    if mode == "wrap":
        return remainder(at - axis.before, axis.length)
    position, last = value_of(at - axis.before), value_of(axis.length - 1)
    if mode == "reflect":
        position = last - abs(last - abs(position))
    # A reflection is clamped too, since under a reader's mask `at` may lie outside the output.
    return as_index(clamp(position, 0, last), axis.length)
