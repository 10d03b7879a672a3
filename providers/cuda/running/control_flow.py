"""Operators that run subgraphs. The host drives them, and queues each iteration without waiting for the last."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_gpu.ir.types import type_of
from onnx_gpu.operators.control_flow import empty_scan_shape, per_scan_value, scan_length, scan_state_count
from onnx_gpu.operators.inputs import HostArray, listed, only_element
from onnx_gpu.operators.shapes import normalize_axis
from onnx_gpu.providers.cuda.registry import operators
from onnx_gpu.providers.cuda.running.concat_split import cut, join
from onnx_gpu.providers.cuda.running.run import AnyTensor, Run, Subgraph


@operators.register("If", host=["condition"])
def if_(condition: HostArray, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Any, ...]:
    """Most Ifs never get here: see `InlinedIf`."""
    return tuple(then_branch() if only_element(condition, "the condition") else else_branch())


@operators.register("Loop", host=["trip_count", "condition"])
def loop(
    trip_count: HostArray | None = None, condition: HostArray | None = None, *initial: Any, body: Subgraph, run: Run
) -> tuple[Any, ...]:
    trips = math.inf if trip_count is None else only_element(trip_count, "the trip count")
    going: AnyTensor = np.array(True) if condition is None else condition
    body = body.for_many_calls()
    carried = run.for_many_reads(list(initial))
    scanned: list[list[AnyTensor]] = []
    while len(scanned) < trips and only_element(going := run.on_host(going), "the condition"):
        going, *results = body(np.array(len(scanned), np.int64), going, *carried)
        carried = results[: len(initial)]
        scanned.append(results[len(initial) :])
    outputs = enumerate(body.graph.outputs[1 + len(initial) :])
    return *carried, *(_stacked(run, [each[position] for each in scanned], output) for position, output in outputs)


@operators.register("Scan", since=9)
def scan(
    *inputs: AnyTensor,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] | None = None,
    scan_input_directions: Sequence[int] | None = None,
    scan_output_axes: Sequence[int] | None = None,
    scan_output_directions: Sequence[int] | None = None,
    run: Run,
) -> tuple[AnyTensor, ...]:
    state_count = scan_state_count(len(inputs), num_scan_inputs)
    output_count = len(body.graph.outputs) - state_count
    sources = [
        _directed(_slices(run, source, axis), backward)
        for source, axis, backward in zip(
            inputs[state_count:],
            per_scan_value("scan_input_axes", scan_input_axes, num_scan_inputs),
            per_scan_value("scan_input_directions", scan_input_directions, num_scan_inputs),
            strict=True,
        )
    ]
    states, scanned = _iterate(body.for_many_calls(), inputs[:state_count], sources)
    outputs = [
        _stacked(run, _directed(values, backward), output, axis)
        for values, output, axis, backward in zip(
            scanned,
            body.graph.outputs[state_count:],
            per_scan_value("scan_output_axes", scan_output_axes, output_count),
            per_scan_value("scan_output_directions", scan_output_directions, output_count),
            strict=True,
        )
    ]
    return *states, *outputs


@operators.register("Scan", until=9, host=["lengths"])
def batched_scan(
    lengths: HostArray | None,
    *inputs: AnyTensor,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] | None = None,
    run: Run,
) -> tuple[AnyTensor, ...]:
    """Every input has a batch axis first. Each row is scanned alone, and its outputs are zero past its length."""
    state_count = scan_state_count(len(inputs), num_scan_inputs)
    if any(each.ndim < 1 + (position >= state_count) for position, each in enumerate(inputs)):
        raise ValueError("every input needs a batch axis, and a scanned one a sequence axis too")
    batch, steps = inputs[0].shape[0], int(scan_length([each.shape[1] for each in inputs[state_count:]]))
    row_lengths = [steps] * batch if lengths is None else listed(lengths)
    if batch == 0 or {len(row_lengths), *(each.shape[0] for each in inputs)} != {batch}:
        raise ValueError("the inputs must have one batch size, of at least 1")
    directions = per_scan_value("scan_input_directions", directions, num_scan_inputs)
    body, outputs = body.for_many_calls(), body.graph.outputs
    rows = []
    for length, *row in zip(row_lengths, *(_slices(run, each, 0) for each in inputs), strict=True):
        if not 0 < length <= steps:
            raise IndexError(f"sequence length {length} is out of range [1, {steps}]")
        sources = [
            _directed(_slices(run, source, 0)[:length], backward)
            for source, backward in zip(row[state_count:], directions, strict=True)
        ]
        states, scanned = _iterate(body, row[:state_count], sources)
        padded = (_with_zeros(run, values, steps) for values in scanned)
        rows.append([*states, *(_stacked(run, *each) for each in zip(padded, outputs[state_count:], strict=True))])
    return tuple(_stacked(run, [row[position] for row in rows], output) for position, output in enumerate(outputs))


@operators.register("SequenceMap")
def sequence_map(
    first: list[AnyTensor], *others: list[AnyTensor] | AnyTensor, body: Subgraph, run: Run
) -> tuple[list[AnyTensor], ...]:
    rest = [each if isinstance(each, list) else [run.for_many_reads(each)] * len(first) for each in others]
    return tuple(_iterate(body.for_many_calls(), [], [first, *rest])[1])


def _iterate(
    body: Subgraph, initial: Sequence[AnyTensor], sources: Sequence[Sequence[AnyTensor]]
) -> tuple[list[AnyTensor], list[list[AnyTensor]]]:
    """The last states, and for each of the body's other outputs, its value in every iteration."""
    scan_length([len(source) for source in sources])
    states = list(initial)
    scanned: list[list[AnyTensor]] = [[] for _ in body.graph.outputs[len(states) :]]
    for elements in zip(*sources, strict=True):
        results = body(*states, *elements)
        states = results[: len(states)]
        for values, result in zip(scanned, results[len(states) :], strict=True):
            values.append(result)
    return states, scanned


def _slices(run: Run, x: AnyTensor, axis: int) -> Sequence[AnyTensor]:
    axis = normalize_axis(axis, x.ndim)
    return cut(run, x, [(*x.shape[:axis], *x.shape[axis + 1 :])] * x.shape[axis], axis)


def _directed(values: Sequence[AnyTensor], backward: int) -> Sequence[AnyTensor]:
    return values[::-1] if backward else values


def _with_zeros(run: Run, values: list[AnyTensor], length: int) -> list[AnyTensor]:
    if len(values) == length:
        return values
    return values + [run.for_many_reads(np.zeros(values[0].shape, values[0].dtype))] * (length - len(values))


def _stacked(run: Run, values: Sequence[AnyTensor], output: ir.Value, axis: int = 0) -> AnyTensor:
    """The values that a body's `output` had in all iterations, along a new axis."""
    if len({value.shape for value in values}) > 1:
        raise ValueError(f"the shape of scan output {output.name!r} changes between iterations")
    each = values[0].shape if values else empty_scan_shape(output)[1:]
    axis = normalize_axis(axis, len(each) + 1)
    shape = (*each[:axis], len(values), *each[axis:])
    return join(run, values, shape, axis) if values else np.empty(shape, type_of(output).leaf_dtype)
