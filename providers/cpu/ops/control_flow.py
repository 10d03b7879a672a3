"""Operators that run subgraphs."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_gpu.ir.types import type_of
from onnx_gpu.operators import shapes
from onnx_gpu.operators.control_flow import empty_scan_shape, per_scan_value, scan_length, scan_state_count
from onnx_gpu.operators.inputs import listed, only_element
from onnx_gpu.providers.cpu.arrays import Array, zero_of
from onnx_gpu.providers.cpu.program import Subgraph
from onnx_gpu.providers.cpu.registry import operators


@operators.register("If")
def if_(condition: Array, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Any, ...]:
    return tuple(then_branch() if only_element(condition, "the condition") else else_branch())


@operators.register("Loop")
def loop(
    trip_count: Array | None = None, condition: Array | None = None, *initial: Any, body: Subgraph
) -> tuple[Any, ...]:
    trips = math.inf if trip_count is None else only_element(trip_count, "the trip count")
    condition = np.array(True) if condition is None else condition
    carried = list(initial)
    scanned: list[list[Array]] = []
    while len(scanned) < trips and only_element(condition, "the condition"):
        condition, *results = body(np.array(len(scanned), np.int64), condition, *carried)
        carried = results[: len(initial)]
        scanned.append(results[len(initial) :])
    return *carried, *_stacked(scanned, body.graph.outputs[1 + len(initial) :])


@operators.register("Scan", since=9)
def scan(
    *inputs: Array,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] | None = None,
    scan_input_directions: Sequence[int] | None = None,
    scan_output_axes: Sequence[int] | None = None,
    scan_output_directions: Sequence[int] | None = None,
) -> tuple[Array, ...]:
    state_count = scan_state_count(len(inputs), num_scan_inputs)
    output_count = len(body.graph.outputs) - state_count
    sources = [
        np.moveaxis(source, shapes.normalize_axis(axis, source.ndim), 0)[:: -1 if backward else 1]
        for source, axis, backward in zip(
            inputs[state_count:],
            per_scan_value("scan_input_axes", scan_input_axes, num_scan_inputs),
            per_scan_value("scan_input_directions", scan_input_directions, num_scan_inputs),
            strict=True,
        )
    ]
    states, scanned = list(inputs[:state_count]), []
    for step in range(scan_length([len(source) for source in sources])):
        results = body(*states, *(source[step, ...] for source in sources))
        states = results[:state_count]
        scanned.append(results[state_count:])
    outputs = [
        np.moveaxis(output[:: -1 if backward else 1], 0, shapes.normalize_axis(axis, output.ndim))
        for output, axis, backward in zip(
            _stacked(scanned, body.graph.outputs[state_count:]),
            per_scan_value("scan_output_axes", scan_output_axes, output_count),
            per_scan_value("scan_output_directions", scan_output_directions, output_count),
            strict=True,
        )
    ]
    return *states, *outputs


@operators.register("Scan", until=9)
def batched_scan(
    lengths: Array | None, *inputs: Array, body: Subgraph, num_scan_inputs: int, directions: Sequence[int] | None = None
) -> tuple[Array, ...]:
    """Every input has a batch axis first. Each row is scanned alone, and its outputs are zero past its length."""
    state_count = scan_state_count(len(inputs), num_scan_inputs)
    if any(each.ndim < 1 + (position >= state_count) for position, each in enumerate(inputs)):
        raise ValueError("every input needs a batch axis, and a scanned one a sequence axis too")
    batch, steps = len(inputs[0]), scan_length([each.shape[1] for each in inputs[state_count:]])
    row_lengths = [steps] * batch if lengths is None else listed(lengths)
    if batch == 0 or {len(row_lengths), *map(len, inputs)} != {batch}:
        raise ValueError("the inputs must have one batch size, of at least 1")
    rows = []
    for row, length in enumerate(row_lengths):
        if not 0 < length <= steps:
            raise IndexError(f"sequence length {length} is out of range [1, {steps}]")
        states = (each[row, ...] for each in inputs[:state_count])
        sources = (each[row, :length] for each in inputs[state_count:])
        results = scan(*states, *sources, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions)
        rows.append([*results[:state_count], *(_extended(each, steps) for each in results[state_count:])])
    return tuple(_stacked(rows, body.graph.outputs))


@operators.register("SequenceMap")
def sequence_map(first: list[Array], *others: list[Array] | Array, body: Subgraph) -> tuple[list[Array], ...]:
    sequences = [first, *(each if isinstance(each, list) else [each] * len(first) for each in others)]
    scan_length([len(each) for each in sequences])
    results = [body(*elements) for elements in zip(*sequences, strict=True)]
    return tuple([result[position] for result in results] for position in range(len(body.graph.outputs)))


def _stacked(iterations: Sequence[Sequence[Array]], outputs: Sequence[ir.Value]) -> list[Array]:
    """Each output's values from all iterations, along a new first axis."""
    if not iterations:
        return [np.empty(empty_scan_shape(output), type_of(output).leaf_dtype) for output in outputs]
    for output, values in zip(outputs, zip(*iterations, strict=True), strict=True):
        if len({value.shape for value in values}) > 1:
            raise ValueError(f"the shape of scan output {output.name!r} changes between iterations")
    return [np.stack(values) for values in zip(*iterations, strict=True)]


def _extended(x: Array, length: int) -> Array:
    return np.concatenate([x, np.full((length - len(x), *x.shape[1:]), zero_of(x.dtype))])
