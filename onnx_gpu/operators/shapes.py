"""Axes, broadcasting, and the shapes that the data-movement operators produce."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from onnx_gpu.operators.sizes import Shape, Size, ceil_div


def normalize_axis(axis: Size, rank: int) -> int:
    if not -rank <= int(axis) < rank:
        raise ValueError(f"axis {axis} is out of range for rank {rank}")
    return int(axis) % rank


def normalize_axes(axes: Sequence[Size], rank: int) -> tuple[int, ...]:
    normalized = tuple(normalize_axis(axis, rank) for axis in axes)
    if len(set(normalized)) != len(normalized):
        raise ValueError(f"axes {list(axes)} name an axis twice")
    return normalized


def reduced_axes(axes: Sequence[Size] | None, rank: int, noop_with_empty_axes: int) -> tuple[int, ...]:
    """As in onnxruntime, a scalar is reduced over no axis, whichever are named."""
    if axes and rank:
        return tuple(sorted({normalize_axis(axis, rank) for axis in axes}))
    return () if noop_with_empty_axes else tuple(range(rank))


def same_size(first: Size, second: Size, what: str) -> Size:
    """One of two sizes that must be equal: a plain integer, if either is."""
    if first != second:
        raise ValueError(f"{what} differ: {first} and {second}")
    return second if isinstance(second, int) else first


class GemmAttributes(NamedTuple):
    alpha: float
    beta: float
    transA: int
    transB: int

    @staticmethod
    def is_one_row(a_rank: int, version: int) -> bool:
        """Before opset 29 gave a vector its own meaning, onnxruntime took it for a matrix of one row."""
        return a_rank == 1 and version < 29

    def transposes(self, a_rank: int, b_rank: int, version: int) -> tuple[bool, bool]:
        if b_rank != 2 or (a_rank != 2 and version < 29):
            raise ValueError("A and B must have rank 2" if version < 29 else "B must have rank 2")
        return bool(self.transA) and a_rank > 1, bool(self.transB)


def square_side(shape: Sequence[Size]) -> Size:
    if len(shape) < 2 or shape[-1] != shape[-2]:
        raise ValueError("the last two axes must form square matrices")
    return shape[-1]


def broadcast_shapes(*shapes: Sequence[Size]) -> Shape:
    rank = max(map(len, shapes))
    result: list[Size] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            known = result[axis]
            if _is_literal_one(size):
                continue
            if _is_literal_one(known):
                result[axis] = size
            elif known == size:
                result[axis] = size if isinstance(size, int) else known
            elif known == 1:
                result[axis] = size
            elif size != 1:
                raise ValueError(f"shapes {' and '.join(str(list(each)) for each in shapes)} do not broadcast")
    return tuple(result)


def check_broadcasts_to(shape: Sequence[Size], target: Sequence[Size]) -> None:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or not all(_is_literal_one(size) or size in (goal, 1) for size, goal in pairs):
        raise ValueError(f"shape {list(shape)} does not broadcast to {list(target)}")


def _is_literal_one(size: Size) -> bool:
    return isinstance(size, int) and size == 1


def aligned_at_axis(shape: Sequence[Size], rank: int, axis: int | None) -> Shape:
    """Before opset 7, a binary operator's second input could be aligned at any axis of its first."""
    return tuple(shape) if axis is None else (*shape, *[1] * (rank - normalize_axis(axis, rank) - len(shape)))


def checked_shape(sizes: Sequence[Size]) -> Shape:
    if any(size < 0 for size in sizes):
        raise ValueError(f"shape {list(sizes)} has a negative size")
    return tuple(sizes)


def reshaped(shape: Sequence[Size], requested: Sequence[Size], allowzero: int) -> Shape:
    problem = f"cannot reshape {list(shape)} to {list(requested)}"
    result = list(requested)
    for axis, size in enumerate(requested):
        if size == 0 and not allowzero:
            if axis >= len(shape):
                raise ValueError(f"{problem}: there is no axis {axis} to copy")
            result[axis] = shape[axis]
    unknown = [axis for axis, size in enumerate(result) if size < 0]
    if len(unknown) > 1 or any(result[axis] != -1 for axis in unknown):
        raise ValueError(f"{problem}: only one size may be negative, and it must be -1")
    if unknown:
        others = [size for axis, size in enumerate(result) if axis != unknown[0]]
        if math.prod(others) == 0:
            # A copied 0 stands on both sides, so it cancels.
            if allowzero or math.prod(shape) != 0:
                raise ValueError(f"{problem}: -1 is ambiguous beside a size of 0")
            result[unknown[0]] = _nonzero_product(shape) // _nonzero_product(others)
        else:
            result[unknown[0]] = math.prod(shape) // math.prod(others)
    if math.prod(result) != math.prod(shape):
        raise ValueError(f"{problem}: the numbers of elements differ")
    return tuple(result)


def _nonzero_product(sizes: Sequence[Size]) -> Size:
    return math.prod(size for size in sizes if size != 0)


def flattened(shape: Sequence[Size], axis: int) -> Shape:
    if not -len(shape) <= axis <= len(shape):
        raise ValueError(f"axis {axis} is out of range for rank {len(shape)}")
    return math.prod(shape[:axis]), math.prod(shape[axis:])


def squeezed(shape: Sequence[Size], axes: Sequence[Size] | None) -> Shape:
    if not axes:
        return tuple(size for size in shape if size != 1)
    dropped = {normalize_axis(axis, len(shape)) for axis in axes}
    for axis in dropped:
        if shape[axis] != 1:
            raise ValueError(f"cannot squeeze axis {axis}, whose size is {shape[axis]}")
    return tuple(size for axis, size in enumerate(shape) if axis not in dropped)


def unsqueezed(shape: Sequence[Size], axes: Sequence[Size]) -> Shape:
    result = list(shape)
    for axis in sorted(normalize_axes(axes, len(shape) + len(axes))):
        result.insert(axis, 1)
    return tuple(result)


def permutation(perm: Sequence[int] | None, rank: int) -> tuple[int, ...]:
    if perm is None:
        return tuple(reversed(range(rank)))
    if sorted(perm) != list(range(rank)):
        raise ValueError(f"perm {list(perm)} is not a permutation of {rank} axes")
    return tuple(perm)


def concatenated(shapes: Sequence[Sequence[Size]], axis: int) -> Shape:
    """`axis` is already normalised. As in onnxruntime, an input with no elements need not match on the other axes."""
    if len({len(shape) for shape in shapes}) != 1:
        raise ValueError("the inputs' ranks differ")
    counted = [shape for shape in shapes if math.prod(shape) != 0] or shapes
    result = list(counted[0])
    for shape in counted[1:]:
        for other, size in enumerate(shape):
            result[other] = (
                result[axis] + size if other == axis else same_size(result[other], size, f"sizes on axis {other}")
            )
    return tuple(result)


def split_sizes(size: Size, split: Sequence[Size] | None, parts: int, num_outputs: int | None = None) -> Shape:
    """Without `split` the parts are equal, but with `num_outputs` the last may be smaller."""
    if num_outputs not in (None, parts):
        raise ValueError(f"num_outputs is {num_outputs}, but the node has {parts} outputs")
    if split:
        if len(split) != parts or any(part < 0 for part in split) or sum(split) != size:
            raise ValueError(f"split {list(split)} does not divide {size} elements among {parts} outputs")
        return tuple(split)
    if size % parts == 0:
        return (size // parts,) * parts
    part = ceil_div(size, parts)
    if num_outputs is None or part * (parts - 1) > size:
        raise ValueError(f"cannot split {size} elements into {parts} equal parts")
    return (*[part] * (parts - 1), size - part * (parts - 1))


def gather_nd_shape(data: Sequence[Size], indices: Sequence[Size], batch_dims: int) -> Shape:
    if not 0 <= batch_dims < min(len(data), len(indices)):
        raise ValueError(f"batch_dims {batch_dims} must be less than the ranks of both inputs")
    depth = int(indices[-1])
    if depth > len(data) - batch_dims:
        raise ValueError(f"an index of {depth} coordinates is too long for the data")
    for axis in range(batch_dims):
        same_size(data[axis], indices[axis], f"batch sizes on axis {axis}")
    return (*indices[:-1], *data[batch_dims + depth :])
