"""Operators that move elements without looking at them."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx_gpu.operators import layouts, shapes
from onnx_gpu.operators.inputs import listed, listed_or_none, only_element
from onnx_gpu.operators.slices import slice_axes
from onnx_gpu.providers.cpu.arrays import Array, along, check_unsigned_indices, subscript, zero_of
from onnx_gpu.providers.cpu.registry import operators


@operators.register("Identity")
def identity(value: Any) -> Any:
    return value


@operators.register("Shape")
def shape_of(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@operators.register("Size")
def size_of(x: Array) -> Array:
    return np.array(x.size, np.int64)


@operators.register("Reshape")
def reshape(x: Array, shape: Array, *, allowzero: int = 0) -> Array:
    return x.reshape(shapes.reshaped(x.shape, listed(shape), allowzero))


@operators.register("Flatten")
def flatten(x: Array, *, axis: int) -> Array:
    return x.reshape(shapes.flattened(x.shape, axis))


@operators.register("Squeeze")
def squeeze(x: Array, axes: Array | None = None) -> Array:
    return x.reshape(shapes.squeezed(x.shape, listed_or_none(axes)))


@operators.register("Unsqueeze")
def unsqueeze(x: Array, axes: Array) -> Array:
    return x.reshape(shapes.unsqueezed(x.shape, listed(axes)))


@operators.register("Transpose")
def transpose(x: Array, *, perm: Sequence[int] | None = None) -> Array:
    return x.transpose(shapes.permutation(perm, x.ndim))


@operators.register("Expand")
def expand(x: Array, shape: Array) -> Array:
    return np.broadcast_to(x, shapes.broadcast_shapes(x.shape, shapes.checked_shape(listed(shape))))


@operators.register("Tile", since=6)
def tile(x: Array, repeats: Array) -> Array:
    return np.tile(x, layouts.tile_repeats(listed(repeats), x.ndim))


@operators.register("Concat")
def concat(*inputs: Array, axis: int) -> Array:
    axis = shapes.normalize_axis(axis, inputs[0].ndim)
    shape = shapes.concatenated([each.shape for each in inputs], axis)
    filled = [each for each in inputs if each.size]
    return np.concatenate(filled, axis) if filled else np.empty(shape, inputs[0].dtype)


@operators.register("Split")
def split(
    x: Array, sizes: Array | None = None, *, axis: int = 0, num_outputs: int | None = None, output_count: int
) -> tuple[Array, ...]:
    axis = shapes.normalize_axis(axis, x.ndim)
    if num_outputs not in (None, output_count):
        raise ValueError(f"num_outputs is {num_outputs}, but the node has {output_count} outputs")
    lengths = None if sizes is None else listed(sizes.astype(np.int64))  # in opset 1 they have the data's type
    return tuple(pieces(x, axis, shapes.split_sizes(x.shape[axis], lengths, output_count, num_outputs is not None)))


def pieces(x: Array, axis: int, lengths: Sequence[int]) -> list[Array]:
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [x[along(axis, slice(start, end))] for start, end in bounds]


@operators.register("Slice")
def slice_(x: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None) -> Array:
    slices = []
    for start, length, step in slice_axes(
        x.shape, listed(starts), listed(ends), listed_or_none(axes), listed_or_none(steps)
    ):
        end = start + length * step
        slices.append(slice(start, end if end >= 0 else None, step))
    return np.asarray(x[subscript(slices)])


@operators.register("Pad")
def pad(x: Array, pads: Array, value: Array | None = None, axes: Array | None = None, *, mode: str) -> Array:
    plan = layouts.padded_axes(x.shape, listed(pads), listed_or_none(axes), mode)
    x = np.asarray(x[subscript(slice(each.start, each.start + each.length) for each in plan)])
    if mode == "constant":
        layouts.check_pad_value(0 if value is None else value.size)
        fill = zero_of(x.dtype) if value is None or value.size == 0 else value.reshape(())
        return _surrounded(x, plan, fill)
    for axis, each in enumerate(plan):
        if each.before or each.after:
            positions = np.arange(-each.before, each.length + each.after)
            if mode == "reflect":
                positions = each.length - 1 - np.abs(each.length - 1 - np.abs(positions))
            x = x.take(positions, axis, mode="wrap" if mode == "wrap" else "clip")
    return x


@operators.register("CenterCropPad")
def center_crop_pad(x: Array, shape: Array, *, axes: Sequence[int] | None = None) -> Array:
    return pad(x, np.array(layouts.centering_pads(x.shape, listed(shape), axes), np.int64), mode="constant")


def _surrounded(x: Array, plan: Sequence[layouts.PaddedAxis], fill: Array) -> Array:
    result = np.full([each.output for each in plan], fill, x.dtype)
    result[subscript(slice(each.before, each.before + each.length) for each in plan)] = x
    return result


@operators.register("DepthToSpace")
def depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    split_shape, perm, shape = layouts.depth_to_space(x.shape, blocksize, mode)
    return x.reshape(split_shape).transpose(perm).reshape(shape)


@operators.register("SpaceToDepth")
def space_to_depth(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    split_shape, perm, shape = layouts.space_to_depth(x.shape, blocksize, mode)
    return x.reshape(split_shape).transpose(perm).reshape(shape)


@operators.register("Trilu")
def trilu(x: Array, k: Array | None = None, *, upper: int) -> Array:
    layouts.check_trilu(x.shape)
    diagonal = 0 if k is None else only_element(k, "k")
    offsets = np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None]
    return np.where(offsets >= diagonal if upper else offsets <= diagonal, x, zero_of(x.dtype))


@operators.register("ReverseSequence")
def reverse_sequence(x: Array, lengths: Array, *, batch_axis: int, time_axis: int) -> Array:
    layouts.check_reverse_sequence(x.shape, lengths.shape, batch_axis, time_axis)
    by_time = x.swapaxes(0, time_axis)
    steps, batch = by_time.shape[:2]
    check_unsigned_indices(lengths, steps + 1)
    time = np.arange(steps)[:, None]
    return by_time[np.where(time < lengths, lengths - 1 - time, time), np.arange(batch)].swapaxes(0, time_axis)
