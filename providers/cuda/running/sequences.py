"""Sequences, which are the host's lists of tensors, and optionals, which are their content or None.

These functions are not lowered, but called in each run. Only cutting and joining move any elements.
"""

from typing import Any

import numpy as np

from onnx_gpu.operators import shapes
from onnx_gpu.operators.inputs import HostArray, only_element
from onnx_gpu.operators.sequences import piece_lengths, sequence_position
from onnx_gpu.providers.cuda.registry import operators
from onnx_gpu.providers.cuda.running.concat_split import cut, join
from onnx_gpu.providers.cuda.running.run import AnyTensor, Run


@operators.register("SequenceEmpty")
def sequence_empty(*, dtype: int | None = None) -> list[AnyTensor]:
    return []


@operators.register("SequenceConstruct")
def sequence_construct(*tensors: AnyTensor) -> list[AnyTensor]:
    return list(tensors)


@operators.register("SequenceLength")
def sequence_length(sequence: list[AnyTensor]) -> HostArray:
    return np.array(len(sequence), np.int64)


@operators.register("SequenceAt", host=["position"])
def sequence_at(sequence: list[AnyTensor], position: HostArray) -> AnyTensor:
    return sequence[sequence_position(only_element(position, "position"), len(sequence))]


@operators.register("SequenceInsert", host=["position"])
def sequence_insert(sequence: list[AnyTensor], tensor: AnyTensor, position: HostArray | None = None) -> list[AnyTensor]:
    wanted = len(sequence) if position is None else only_element(position, "position")
    at = sequence_position(wanted, len(sequence), inserting=True)
    return [*sequence[:at], tensor, *sequence[at:]]


@operators.register("SequenceErase", host=["position"])
def sequence_erase(sequence: list[AnyTensor], position: HostArray | None = None) -> list[AnyTensor]:
    at = sequence_position(-1 if position is None else only_element(position, "position"), len(sequence))
    return [*sequence[:at], *sequence[at + 1 :]]


@operators.register("SplitToSequence", host=["split"])
def split_to_sequence(
    x: AnyTensor, split: HostArray | None = None, *, axis: int, keepdims: int, run: Run
) -> list[AnyTensor]:
    axis = shapes.normalize_axis(axis, x.ndim)
    lengths = piece_lengths(x.shape[axis], 1 if split is None else split.tolist())
    kept = [() if split is None and not keepdims else (int(length),) for length in lengths]
    return list(cut(run, x, [(*x.shape[:axis], *own, *x.shape[axis + 1 :]) for own in kept], axis))


@operators.register("ConcatFromSequence")
def concat_from_sequence(sequence: list[AnyTensor], *, axis: int, new_axis: int, run: Run) -> AnyTensor:
    if not sequence:
        raise ValueError("the sequence is empty")
    given = [shapes.unsqueezed(each.shape, [axis]) if new_axis else each.shape for each in sequence]
    axis = shapes.normalize_axis(axis, len(given[0]))
    return join(run, sequence, tuple(map(int, shapes.concatenated(given, axis))), axis)


@operators.register("Optional")
def optional(content: Any = None, *, type: object = None) -> Any:
    return content


@operators.register("OptionalHasElement")
def optional_has_element(content: Any = None) -> HostArray:
    return np.array(content is not None)


@operators.register("OptionalGetElement")
def optional_get_element(content: Any) -> Any:
    """Given a plain tensor it is lowered instead, as Identity is."""
    if content is None:
        raise ValueError("the optional is empty")
    return content
