"""Sequences, which are lists that nothing edits, and optionals, which are their content or None."""

from typing import Any

import numpy as np

from onnx_gpu.operators import shapes
from onnx_gpu.operators.inputs import only_element
from onnx_gpu.operators.sequences import piece_lengths, sequence_position
from onnx_gpu.providers.cpu.arrays import Array
from onnx_gpu.providers.cpu.ops.layout import concat, pieces
from onnx_gpu.providers.cpu.registry import operators


@operators.register("SequenceEmpty")
def sequence_empty(*, dtype: int | None = None) -> list[Array]:
    return []


@operators.register("SequenceConstruct")
def sequence_construct(*tensors: Array) -> list[Array]:
    return list(tensors)


@operators.register("SequenceLength")
def sequence_length(sequence: list[Array]) -> Array:
    return np.array(len(sequence), np.int64)


@operators.register("SequenceAt")
def sequence_at(sequence: list[Array], position: Array) -> Array:
    return sequence[sequence_position(only_element(position, "position"), len(sequence))]


@operators.register("SequenceInsert")
def sequence_insert(sequence: list[Array], tensor: Array, position: Array | None = None) -> list[Array]:
    wanted = len(sequence) if position is None else only_element(position, "position")
    at = sequence_position(wanted, len(sequence), inserting=True)
    return [*sequence[:at], tensor, *sequence[at:]]


@operators.register("SequenceErase")
def sequence_erase(sequence: list[Array], position: Array | None = None) -> list[Array]:
    at = sequence_position(-1 if position is None else only_element(position, "position"), len(sequence))
    return [*sequence[:at], *sequence[at + 1 :]]


@operators.register("SplitToSequence")
def split_to_sequence(x: Array, split: Array | None = None, *, axis: int, keepdims: int) -> list[Array]:
    axis = shapes.normalize_axis(axis, x.ndim)
    parts = [x[part] for part in pieces(axis, piece_lengths(x.shape[axis], 1 if split is None else split.tolist()))]
    return [part.squeeze(axis) for part in parts] if split is None and not keepdims else parts


@operators.register("ConcatFromSequence")
def concat_from_sequence(sequence: list[Array], *, axis: int, new_axis: int) -> Array:
    if not sequence:
        raise ValueError("the sequence is empty")
    if new_axis:
        sequence = [each.reshape(shapes.unsqueezed(each.shape, [axis])) for each in sequence]
    return np.asarray(concat(*sequence, axis=axis)(*sequence))


@operators.register("Optional")
def optional(content: Any = None, *, type: object = None) -> Any:
    return content


@operators.register("OptionalHasElement")
def optional_has_element(content: Any = None) -> Array:
    return np.array(content is not None)


@operators.register("OptionalGetElement")
def optional_get_element(content: Any) -> Any:
    if content is None:
        raise ValueError("the optional is empty")
    return content
