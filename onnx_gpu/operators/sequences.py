"""Sequences, which are lists that nothing edits, and optionals, which are their content or None.

The host does this work for every provider. Only cutting and joining move any elements, which is left to its `Storage`.
"""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from onnx_gpu.operators import shapes
from onnx_gpu.operators.inputs import HostArray, only_element
from onnx_gpu.operators.registry import Registry
from onnx_gpu.operators.sizes import Shape

AnyTensor: TypeAlias = Any  # an array, or a provider's own tensor, which has a `shape`, an `ndim` and a `dtype` too

operators = Registry()


class Storage(Protocol):
    """What a provider does with its tensors for the operators that the host drives. Axes are not negative."""

    def on_host(self, tensor: AnyTensor) -> HostArray: ...

    def for_many_reads(self, value: Any) -> Any:
        """A tensor, or a list of values, put where it is cheap to read again and again."""

    def split(self, x: AnyTensor, lengths: Sequence[int], axis: int) -> Sequence[AnyTensor]: ...

    def unstack(self, x: AnyTensor, positions: range, axis: int) -> Iterable[AnyTensor]:
        """The slices at `positions`, which lack the axis."""

    def join(self, pieces: Sequence[AnyTensor], shape: Shape, axis: int) -> AnyTensor:
        """The tensor of `shape` that the pieces make up. Whether or not they have `axis`, they have all the others."""


class GrowingSequence(Sequence[AnyTensor]):
    """A sequence inside a Loop: the start of a list that longer ones share, so that appending copies nothing."""

    def __init__(self, shared: list[AnyTensor]) -> None:
        self._shared, self._length = shared, len(shared)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, at: Any) -> Any:
        places = range(self._length)[at]
        return self._shared[places] if isinstance(places, int) else [self._shared[place] for place in places]

    def inserted(self, place: int, tensor: AnyTensor) -> "GrowingSequence":
        longer = self._shared if place == len(self._shared) else self._shared[: self._length]
        longer.insert(place, tensor)
        return GrowingSequence(longer)


@operators.register("SequenceEmpty")
def sequence_empty() -> list[AnyTensor]:
    return []


@operators.register("SequenceConstruct")
def sequence_construct(*tensors: AnyTensor) -> list[AnyTensor]:
    return list(tensors)


@operators.register("SequenceLength")
def sequence_length(sequence: Sequence[AnyTensor]) -> HostArray:
    return np.array(len(sequence), np.int64)


@operators.register("SequenceAt", host=["position"])
def sequence_at(sequence: Sequence[AnyTensor], position: HostArray) -> AnyTensor:
    return sequence[_place(position, len(sequence), last=len(sequence) - 1)]


@operators.register("SequenceInsert", host=["position"])
def sequence_insert(
    sequence: Sequence[AnyTensor], tensor: AnyTensor, position: HostArray | None = None
) -> Sequence[AnyTensor]:
    place = _place(position, len(sequence), last=len(sequence))
    if isinstance(sequence, GrowingSequence):
        return sequence.inserted(place, tensor)
    return [*sequence[:place], tensor, *sequence[place:]]


@operators.register("SequenceErase", host=["position"])
def sequence_erase(sequence: Sequence[AnyTensor], position: HostArray | None = None) -> list[AnyTensor]:
    at = _place(position, len(sequence), last=len(sequence) - 1)
    return [*sequence[:at], *sequence[at + 1 :]]


def _place(position: HostArray | None, length: int, last: int) -> int:
    at = only_element(position, "position", default=last)
    if not -length <= at <= last:
        raise IndexError(f"position {at} is out of range [{-length}, {last}]")
    return int(at + length if at < 0 else at)


@operators.register("SplitToSequence", host=["split"])
def split_to_sequence(
    x: AnyTensor, split: HostArray | None = None, *, axis: int, keepdims: int, storage: Storage
) -> list[AnyTensor]:
    axis = shapes.normalize_axis(axis, x.ndim)
    if split is None and not keepdims:
        return list(storage.unstack(x, range(x.shape[axis]), axis))
    return list(storage.split(x, _piece_lengths(x.shape[axis], 1 if split is None else split.tolist()), axis))


def _piece_lengths(size: int, split: int | list[int]) -> Sequence[int]:
    """`split` is the length of each piece, or of all but a shorter last one."""
    if isinstance(split, list):
        if any(isinstance(length, list) for length in split):
            raise ValueError("split must have a rank of 0 or 1")
        if not split and size != 0:
            raise ValueError(f"an empty split does not divide {size} elements")
        return shapes.split_sizes(size, split, len(split)) if split else ()
    if split < 1:
        raise ValueError(f"split must be positive, not {split}")
    return [split] * (size // split) + ([size % split] if size % split else [])


@operators.register("ConcatFromSequence")
def concat_from_sequence(sequence: Sequence[AnyTensor], *, axis: int, new_axis: int, storage: Storage) -> AnyTensor:
    if not sequence:
        raise ValueError("the sequence is empty")
    given = [shapes.unsqueezed(each.shape, [axis]) if new_axis else each.shape for each in sequence]
    axis = shapes.normalize_axis(axis, len(given[0]))
    return storage.join(sequence, shapes.concatenated(given, axis), axis)


@operators.register("Optional")
def optional(content: Any = None) -> Any:
    return content


@operators.register("OptionalHasElement")
def optional_has_element(content: Any = None) -> HostArray:
    return np.array(content is not None)


@operators.register("OptionalGetElement")
def optional_get_element(content: Any) -> Any:
    """Given a plain tensor, CUDA lowers it, as it does Identity."""
    if content is None:
        raise ValueError("the optional is empty")
    return content
