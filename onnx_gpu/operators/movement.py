"""Where Pad, Tile and the other operators that arrange elements put each one, and what their inputs must satisfy."""

from collections.abc import Sequence
from typing import NamedTuple

from onnx_gpu.operators.shapes import checked_shape, normalize_axes, same_size
from onnx_gpu.operators.sizes import Shape, Size


class PaddedAxis(NamedTuple):
    """`length` elements from `start` are kept, and `before` and `after` new ones go around them. None is negative."""

    start: Size
    length: Size
    before: Size
    after: Size

    @property
    def output(self) -> Size:
        return self.before + self.length + self.after


class Rearrangement(NamedTuple):
    """Reshape to `split_shape`, transpose by `perm`, and reshape to `shape`."""

    split_shape: Shape
    perm: tuple[int, ...]
    shape: Shape


def padded_axes(
    shape: Sequence[Size], pads: Sequence[Size], axes: Sequence[Size] | None, mode: str
) -> list[PaddedAxis]:
    """One for every axis of `shape`. A negative pad crops first, and the mode repeats only what is left."""
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise ValueError(f"mode cannot be {mode!r}")
    named = range(len(shape)) if axes is None else normalize_axes(axes, len(shape))
    if len(pads) != 2 * len(named):
        raise ValueError(f"pads must have {2 * len(named)} values, not {len(pads)}")
    result = [PaddedAxis(0, size, 0, 0) for size in shape]
    for position, axis in enumerate(named):
        result[axis] = _padded_axis(axis, shape[axis], pads[position], pads[position + len(named)], mode)
    return result


def _padded_axis(axis: int, size: Size, before: Size, after: Size, mode: str) -> PaddedAxis:
    output = before + size + after
    if output < 0:
        raise ValueError(f"the pads leave a negative size on axis {axis}")
    # Not with `max`, which would tell a symbolic pad of 0 from a positive one.
    start, before = (0, before) if before >= 0 else (-before, 0)
    cropped, after = (0, after) if after >= 0 else (-after, 0)
    length = size - start - cropped
    if length <= 0:
        if mode != "constant" and output != 0:
            raise ValueError(f"axis {axis} has no element to {mode}-pad with")
        return PaddedAxis(0, 0, output, 0)
    if mode == "reflect" and (before >= length or after >= length):
        raise ValueError(f"a reflecting pad must be smaller than the {length} elements of axis {axis}")
    return PaddedAxis(start, length, before, after)


def centering_pads(shape: Sequence[Size], sizes: Sequence[Size], axes: Sequence[int] | None) -> list[Size]:
    """CenterCropPad as Pad's pads. An odd element is added to the end, or cropped from it."""
    named = range(len(shape)) if axes is None else normalize_axes(axes, len(shape))
    if len(sizes) != len(named):
        raise ValueError(f"shape must have {len(named)} values, not {len(sizes)}")
    pads: list[Size] = [0] * (2 * len(shape))
    for axis, size in zip(named, checked_shape(sizes), strict=True):
        growth = size - shape[axis]
        pads[axis] = growth // 2 if growth >= 0 else -(-growth // 2)
        pads[axis + len(shape)] = growth - pads[axis]
    return pads


def tile_repeats(repeats: Sequence[Size], rank: int) -> Shape:
    if len(repeats) != rank or any(count < 0 for count in repeats):
        raise ValueError(f"repeats must be {rank} values of at least 0, not {list(repeats)}")
    return tuple(repeats)


def depth_to_space(shape: Sequence[Size], block: int, mode: str) -> Rearrangement:
    batch, channels, height, width = _checked_for_blocks(shape, block, mode)
    if channels % block**2 != 0:
        raise ValueError(f"the square of blocksize {block} does not divide {channels} channels")
    depth = channels // block**2
    output = (batch, depth, height * block, width * block)
    if mode == "DCR":
        return Rearrangement((batch, block, block, depth, height, width), (0, 3, 4, 1, 5, 2), output)
    return Rearrangement((batch, depth, block, block, height, width), (0, 1, 4, 2, 5, 3), output)


def space_to_depth(shape: Sequence[Size], block: int, mode: str) -> Rearrangement:
    batch, channels, height, width = _checked_for_blocks(shape, block, mode)
    if height % block != 0 or width % block != 0:
        raise ValueError(f"blocksize {block} does not divide the height and the width")
    return Rearrangement(
        (batch, channels, height // block, block, width // block, block),
        (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4),
        (batch, channels * block**2, height // block, width // block),
    )


def _checked_for_blocks(shape: Sequence[Size], block: int, mode: str) -> Sequence[Size]:
    if len(shape) != 4:
        raise ValueError("the input must have rank 4")
    if block < 1:
        raise ValueError(f"blocksize must be positive, not {block}")
    if mode not in ("DCR", "CRD"):
        raise ValueError(f"mode must be DCR or CRD, not {mode!r}")
    return shape


def check_reverse_sequence(shape: Sequence[Size], lengths: Sequence[Size], batch_axis: int, time_axis: int) -> None:
    if {batch_axis, time_axis} != {0, 1}:
        raise ValueError("one of batch_axis and time_axis must be 0, and the other 1")
    if len(shape) < 2 or len(lengths) != 1:
        raise ValueError("the input must have a rank of at least 2, and sequence_lens a rank of 1")
    same_size(shape[batch_axis], lengths[0], "the batch size and the number of sequence lengths")


def check_pad_value(size: Size) -> None:
    """One with no elements stands for the default."""
    if size > 1:
        raise ValueError(f"constant_value must have one element, not {size}")


def check_trilu(shape: Sequence[Size]) -> None:
    if len(shape) < 2:
        raise ValueError("the input must have a rank of at least 2")


def check_eye_like(shape: Sequence[Size]) -> None:
    if len(shape) != 2:
        raise ValueError("the input must have rank 2")


def one_hot_classes(depth: Size | float, values: Sequence[Size]) -> Size:
    classes = int(depth) if isinstance(depth, float) else depth
    if classes < 1:
        raise ValueError(f"depth must be positive, not {classes}")
    if tuple(values) != (2,):
        raise ValueError("values must have two elements: off and on")
    return classes
