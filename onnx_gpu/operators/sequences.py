"""Positions in a sequence, and the pieces of SplitToSequence."""

from onnx_gpu.operators.shapes import split_sizes
from onnx_gpu.operators.sizes import Shape, Size


def sequence_position(position: Size, length: int, inserting: bool = False) -> int:
    last = length if inserting else length - 1
    if not -length <= position <= last:
        raise IndexError(f"position {position} is out of range [{-length}, {last}]")
    return int(position + length if position < 0 else position)


def piece_lengths(size: Size, split: Size | list[Size]) -> Shape:
    """`split` is the length of each piece, or of all but a shorter last one."""
    if isinstance(split, list):
        if any(isinstance(length, list) for length in split):
            raise ValueError("split must have a rank of 0 or 1")
        if not split and size != 0:
            raise ValueError(f"an empty split does not divide {size} elements")
        return split_sizes(size, split, len(split), uneven=False) if split else ()
    if split < 1:
        raise ValueError(f"split must be positive, not {split}")
    return (*[split] * int(size // split), *([size % split] if size % split != 0 else []))
