"""Operators that move elements without looking at them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx_gpu.operators import movement, shapes
from onnx_gpu.operators.inputs import listed, listed_or_none, only_element
from onnx_gpu.operators.sizes import Shape
from onnx_gpu.operators.slices import slice_axes
from onnx_gpu.providers.cpu.arrays import Array, check_room, check_unsigned_indices, pieces, subscript, zero_of
from onnx_gpu.providers.cpu.registry import Kernel, fresh, operators, specializes


@operators.register("Identity")
def identity(value: Any) -> Any:
    return value


@operators.register("Shape")
@fresh
def shape_of(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@operators.register("Size")
@fresh
def size_of(x: Array) -> Array:
    return np.array(x.size, np.int64)


@operators.register("Reshape", host=["shape"])
@specializes
def reshape(x: Array, shape: Array, *, allowzero: int = 0) -> Kernel:
    return _reshaping(shapes.reshaped(x.shape, listed(shape), allowzero))


@operators.register("Flatten")
@specializes
def flatten(x: Array, *, axis: int) -> Kernel:
    return _reshaping(shapes.flattened(x.shape, axis))


@operators.register("Squeeze", host=["axes"])
@specializes
def squeeze(x: Array, axes: Array | None = None) -> Kernel:
    return _reshaping(shapes.squeezed(x.shape, listed_or_none(axes)))


@operators.register("Unsqueeze", host=["axes"])
@specializes
def unsqueeze(x: Array, axes: Array) -> Kernel:
    return _reshaping(shapes.unsqueezed(x.shape, listed(axes)))


def _reshaping(shape: Shape) -> Kernel:
    return lambda x, *_: x.reshape(shape)


@operators.register("Transpose")
@specializes
def transpose(x: Array, *, perm: Sequence[int] | None = None) -> Kernel:
    axes = shapes.permutation(perm, x.ndim)
    return lambda x: x.transpose(axes)


@operators.register("Expand", host=["shape"])
@specializes
def expand(x: Array, shape: Array) -> Kernel:
    target = shapes.broadcast_shapes(x.shape, shapes.checked_shape(listed(shape)))
    check_room(target, x.dtype)
    return _reshaping(target) if math.prod(target) == x.size > 0 else lambda x, _: np.broadcast_to(x, target)


@operators.register("Tile", since=6)
def tile(x: Array, repeats: Array) -> Array:
    counts = movement.tile_repeats(listed(repeats), x.ndim)
    check_room([*x.shape, *counts], x.dtype)
    return np.tile(x, counts)


@operators.register("Concat")
@specializes
@fresh
def concat(*inputs: Array, axis: int) -> Kernel:
    axis = shapes.normalize_axis(axis, inputs[0].ndim)
    shape = shapes.concatenated([each.shape for each in inputs], axis)
    if all(each.size for each in inputs):
        return lambda *inputs: np.concatenate(inputs, axis)
    if any(each.size for each in inputs):
        return lambda *inputs: np.concatenate([each for each in inputs if each.size], axis)
    return lambda *inputs: np.empty(shape, inputs[0].dtype)


@operators.register("Split", host=["sizes"])
@specializes
def split(
    x: Array, sizes: Array | None = None, *, axis: int = 0, num_outputs: int | None = None, output_count: int
) -> Kernel:
    axis = shapes.normalize_axis(axis, x.ndim)
    lengths = None if sizes is None else listed(sizes.astype(np.int64))  # in opset 1 they have the data's type
    parts = pieces(axis, shapes.split_sizes(x.shape[axis], lengths, output_count, num_outputs))
    return lambda x, *_: tuple([x[part] for part in parts])


@operators.register("Slice", host=["starts", "ends", "axes", "steps"])
@specializes
def slice_(x: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None) -> Kernel:
    slices = []
    for start, length, step in slice_axes(
        x.shape, listed(starts), listed(ends), listed_or_none(axes), listed_or_none(steps)
    ):
        end = start + length * step
        slices.append(slice(start, end if end >= 0 else None, step))
    part = subscript(slices)
    return lambda x, *_: x[part]


@operators.register("Pad", host=["pads", "axes"])
@specializes
def pad(x: Array, pads: Array, value: Array | None = None, axes: Array | None = None, *, mode: str) -> Kernel:
    padded = movement.padded_axes(x.shape, listed(pads), listed_or_none(axes), mode)
    if mode != "constant":
        return _padding_with_own_elements(padded, mode)
    movement.check_pad_value(0 if value is None else value.size)
    kept, shape = _kept_part(padded), [each.output for each in padded]
    interior = subscript(slice(each.before, each.before + each.length) for each in padded)

    def surround(x: Array, pads: Array, value: Array | None = None, axes: Array | None = None) -> Array:
        result = np.full(shape, zero_of(x.dtype) if value is None or value.size == 0 else value.reshape(()), x.dtype)
        result[interior] = x[kept]
        return result

    return surround


def _padding_with_own_elements(padded: Sequence[movement.PaddedAxis], mode: str) -> Kernel:
    """The kernel keeps only the sources of the margins, so that it stays small however long the axis is."""
    kept = _kept_part(padded)
    margins = [
        (axis, _sources(each, -each.before, 0, mode), _sources(each, each.length, each.length + each.after, mode))
        for axis, each in enumerate(padded)
        if each.before or each.after
    ]

    def extend(x: Array, *_: Array | None) -> Array:
        x = x[kept]
        for axis, before, after in margins:
            x = np.concatenate([x.take(before, axis), x, x.take(after, axis)], axis)
        return x

    return extend


def _sources(axis: movement.PaddedAxis, start: int, end: int, mode: str) -> Array:
    """The elements that the positions from `start` to `end`, which lie outside the axis, repeat."""
    positions, last = np.arange(start, end), axis.length - 1
    if mode == "reflect":
        positions = last - np.abs(last - np.abs(positions))
    return np.asarray(positions % axis.length if mode == "wrap" else positions.clip(0, last))


def _kept_part(padded: Sequence[movement.PaddedAxis]) -> tuple[Any, ...]:
    """Negative pads crop."""
    return subscript(slice(each.start, each.start + each.length) for each in padded)


@operators.register("CenterCropPad")
def center_crop_pad(x: Array, shape: Array, *, axes: Sequence[int] | None = None) -> Array:
    pads = np.array(movement.centering_pads(x.shape, listed(shape), axes), np.int64)
    return np.asarray(pad(x, pads, mode="constant")(x, pads))


@operators.register("DepthToSpace")
def depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    split_shape, perm, shape = movement.depth_to_space(x.shape, blocksize, mode)
    return x.reshape(split_shape).transpose(perm).reshape(shape)


@operators.register("SpaceToDepth")
def space_to_depth(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    split_shape, perm, shape = movement.space_to_depth(x.shape, blocksize, mode)
    return x.reshape(split_shape).transpose(perm).reshape(shape)


@operators.register("Trilu")
def trilu(x: Array, k: Array | None = None, *, upper: int) -> Array:
    movement.check_trilu(x.shape)
    diagonal = only_element(k, "k", default=0)
    offsets = np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None]
    return np.where(offsets >= diagonal if upper else offsets <= diagonal, x, zero_of(x.dtype))


@operators.register("ReverseSequence")
def reverse_sequence(x: Array, lengths: Array, *, batch_axis: int, time_axis: int) -> Array:
    movement.check_reverse_sequence(x.shape, lengths.shape, batch_axis, time_axis)
    check_unsigned_indices(lengths, x.shape[time_axis] + 1)
    return reversed_rows(x.swapaxes(0, time_axis), lengths).swapaxes(0, time_axis)


def reversed_rows(by_time: Array, lengths: Array) -> Array:
    """Of [steps, rows, ...], with each row's valid steps reversed, and the rest left."""
    times = np.arange(len(by_time))[:, None]
    return by_time[np.where(times < lengths, lengths - 1 - times, times), np.arange(len(lengths))]
