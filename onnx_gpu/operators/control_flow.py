"""Operators that run subgraphs. The host drives them for every provider, and waits for nothing but a condition."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from onnx_gpu.ir.structure import constant_of
from onnx_gpu.ir.types import STRING, type_of
from onnx_gpu.operators.inputs import HostArray, listed, only_element
from onnx_gpu.operators.registry import Registry
from onnx_gpu.operators.sequences import AnyTensor, GrowingSequence, Storage
from onnx_gpu.operators.shapes import normalize_axis, same_size

operators = Registry()


@dataclasses.dataclass(frozen=True)
class Subgraph:
    """A compiled graph attribute, together with what it reads from the graphs around it in this run."""

    graph: ir.Graph
    program: Callable[[Sequence[Any]], list[Any]]
    captured: list[Any]

    def __call__(self, *inputs: Any) -> list[Any]:
        return self.program([*inputs, *self.captured])

    def for_many_calls(self, storage: Storage) -> Self:
        return dataclasses.replace(self, captured=storage.for_many_reads(self.captured))


@operators.register("If", host=["condition"])
def if_(condition: HostArray, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Any, ...]:
    """On CUDA, most Ifs never get here: see `InlinedIf`."""
    return tuple(then_branch() if only_element(condition, "the condition") else else_branch())


@operators.register("Loop", host=["trip_count", "condition"])
def loop(
    trip_count: HostArray | None = None,
    condition: HostArray | None = None,
    *initial: Any,
    body: Subgraph,
    storage: Storage,
) -> tuple[Any, ...]:
    trips = only_element(trip_count, "the trip count", default=math.inf)
    going = np.array(True) if condition is None else condition
    body, carried = body.for_many_calls(storage), storage.for_many_reads(list(initial))
    carried = [GrowingSequence([*each]) if isinstance(each, list) else each for each in carried]
    scanned: list[list[AnyTensor]] = []
    while len(scanned) < trips and only_element(going := storage.on_host(going), "the condition"):
        going, *results = body(np.array(len(scanned), np.int64), going, *carried)
        carried = results[: len(initial)]
        scanned.append(results[len(initial) :])
    carried = [[*each] if isinstance(each, GrowingSequence) else each for each in carried]
    return *carried, *_each_stacked(storage, scanned, body.graph.outputs[1 + len(initial) :])


@operators.register("Scan", since=9)
def scan(
    *inputs: AnyTensor,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] | None = None,
    scan_input_directions: Sequence[int] | None = None,
    scan_output_axes: Sequence[int] | None = None,
    scan_output_directions: Sequence[int] | None = None,
    storage: Storage,
) -> tuple[AnyTensor, ...]:
    state_count = _state_count(len(inputs), num_scan_inputs)
    sources, outputs = inputs[state_count:], body.graph.outputs[state_count:]
    given_axes = _per_value("scan_input_axes", scan_input_axes, num_scan_inputs)
    axes = [normalize_axis(axis, source.ndim) for source, axis in zip(sources, given_axes, strict=True)]
    input_steps = _steps("scan_input_directions", scan_input_directions, num_scan_inputs)
    times = range(_common_length([source.shape[axis] for source, axis in zip(sources, axes, strict=True)]))
    slices = [storage.unstack(x, times[::step], axis) for x, step, axis in zip(sources, input_steps, axes, strict=True)]
    states, scanned = _iterate(body.for_many_calls(storage), inputs[:state_count], slices)
    output_axes = _per_value("scan_output_axes", scan_output_axes, len(outputs))
    output_steps = _steps("scan_output_directions", scan_output_directions, len(outputs))
    results = zip(scanned, output_steps, outputs, output_axes, strict=True)
    return *states, *(_stacked(storage, values[::step], output, axis) for values, step, output, axis in results)


@operators.register("Scan", until=9, host=["lengths"])
def batched_scan(
    lengths: HostArray | None,
    *inputs: AnyTensor,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] | None = None,
    storage: Storage,
) -> tuple[AnyTensor, ...]:
    """Every input has a batch axis first. Each row is scanned alone, and its outputs are zero past its length."""
    state_count = _state_count(len(inputs), num_scan_inputs)
    if any(each.ndim < 1 + (position >= state_count) for position, each in enumerate(inputs)):
        raise ValueError("every input needs a batch axis, and a scanned one a sequence axis too")
    batch, longest = inputs[0].shape[0], _common_length([each.shape[1] for each in inputs[state_count:]])
    row_lengths = [longest] * batch if lengths is None else listed(lengths)
    if batch == 0 or {len(row_lengths), *(each.shape[0] for each in inputs)} != {batch}:
        raise ValueError("the inputs must have one batch size, of at least 1")
    steps = _steps("scan_input_directions", directions, num_scan_inputs)
    body, outputs = body.for_many_calls(storage), body.graph.outputs
    rows = []
    for length, *row in zip(row_lengths, *(storage.unstack(each, range(batch), 0) for each in inputs), strict=True):
        if not 0 < length <= longest:
            raise IndexError(f"sequence length {length} is out of range [1, {longest}]")
        sources = zip(row[state_count:], steps, strict=True)
        slices = [storage.unstack(source, range(length)[::step], 0) for source, step in sources]
        states, scanned = _iterate(body, row[:state_count], slices)
        padded = (_with_zeros(storage, values, longest) for values in scanned)
        rows.append([*states, *(_stacked(storage, *each) for each in zip(padded, outputs[state_count:], strict=True))])
    return tuple(_each_stacked(storage, rows, outputs))


@operators.register("SequenceMap")
def sequence_map(
    first: Sequence[AnyTensor], *others: Sequence[AnyTensor] | AnyTensor, body: Subgraph, storage: Storage
) -> tuple[list[AnyTensor], ...]:
    rest = [each if isinstance(each, Sequence) else [storage.for_many_reads(each)] * len(first) for each in others]
    _common_length([len(each) for each in (first, *rest)])
    return tuple(_iterate(body.for_many_calls(storage), [], [first, *rest])[1])


def _iterate(
    body: Subgraph, states: Sequence[AnyTensor], sources: Sequence[Iterable[AnyTensor]]
) -> tuple[Sequence[AnyTensor], list[list[AnyTensor]]]:
    """The last states, and for each of the body's other outputs, its value in every iteration."""
    scanned: list[list[AnyTensor]] = [[] for _ in body.graph.outputs[len(states) :]]
    for elements in zip(*sources, strict=True):
        results = body(*states, *elements)
        states = results[: len(states)]
        for values, result in zip(scanned, results[len(states) :], strict=True):
            values.append(result)
    return states, scanned


def _with_zeros(storage: Storage, values: list[AnyTensor], length: int) -> list[AnyTensor]:
    if len(values) == length:
        return values
    zeros = np.full(values[0].shape, "" if values[0].dtype == STRING else 0, values[0].dtype)
    return values + [storage.for_many_reads(zeros)] * (length - len(values))


def _each_stacked(storage: Storage, iterations: Sequence[list[AnyTensor]], outputs: Sequence[ir.Value]) -> list[Any]:
    return [_stacked(storage, [each[at] for each in iterations], output) for at, output in enumerate(outputs)]


def _stacked(storage: Storage, values: Sequence[AnyTensor], output: ir.Value, axis: int = 0) -> AnyTensor:
    """The values that a body's `output` had in all iterations, along a new axis."""
    if len({value.shape for value in values}) > 1:
        raise ValueError(f"the shape of scan output {output.name!r} changes between iterations")
    each = values[0].shape if values else _declared_shape(output)
    axis = normalize_axis(axis, len(each) + 1)
    shape = (*each[:axis], len(values), *each[axis:])
    return storage.join(values, shape, axis) if values else np.empty(shape, type_of(output).leaf_dtype)


def _declared_shape(output: ir.Value) -> tuple[int, ...]:
    """After no iteration, only the body's declaration can tell an output's sizes. An unknown one is 0."""
    if (constant := constant_of(output)) is not None:
        return constant.shape
    return tuple(max(size, 0) if isinstance(size, int) else 0 for size in output.shape or ())


def _state_count(input_count: int, num_scan_inputs: int) -> int:
    if not 1 <= num_scan_inputs <= input_count:
        raise ValueError(f"num_scan_inputs must be between 1 and {input_count}, not {num_scan_inputs}")
    return input_count - num_scan_inputs


def _common_length(lengths: Sequence[int]) -> int:
    for length in lengths[1:]:
        same_size(lengths[0], length, "the lengths of the scanned inputs")
    return lengths[0]


def _per_value(name: str, values: Sequence[int] | None, count: int) -> Sequence[int]:
    """One of Scan's lists of axes or directions, which default to zeros."""
    if values and len(values) != count:
        raise ValueError(f"{name} must have {count} values, not {len(values)}")
    return values or (0,) * count


def _steps(name: str, directions: Sequence[int] | None, count: int) -> list[int]:
    return [-1 if backward else 1 for backward in _per_value(name, directions, count)]
