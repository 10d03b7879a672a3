"""Cuts a part wherever the host needs a value that the device computes, such as a Reshape's shape.

Each piece is a segment: it is lowered on its own, and its launches make one graph.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_gpu.graph.structure import constant_of, is_operator
from onnx_gpu.operators.registry import Operation
from onnx_gpu.operators.schemas import is_random
from onnx_gpu.provider import Part
from onnx_gpu.providers.cuda.planning.data_dependent import split_at_count
from onnx_gpu.providers.cuda.registry import operators

# A model input declared with at most this many elements may take part in shape arithmetic.
_SMALL_INPUT = 8


@dataclass(frozen=True)
class Segment:
    operations: tuple[Operation, ...]
    inputs: tuple[ir.Value, ...]
    outputs: tuple[ir.Value, ...]
    host_values: frozenset[ir.Value]  # the inputs that the host must know, and the results that it computes itself
    read_back: frozenset[ir.Value]  # the outputs that a later segment needs on the host


def reads_only_shape(node: ir.Node) -> bool:
    return is_operator(node, "Shape", "Size")


def cut_into_segments(part: Part) -> list[Segment]:
    operations = [operation for node in part.nodes for operation in split_at_count(operators.bind(node))]
    on_host = _computable_on_host(operations, part.inputs)
    needed = _needed_on_host(operations, on_host)
    levels: dict[ir.Value, int] = {}
    groups: dict[int, list[Operation]] = defaultdict(list)
    for operation in operations:
        level = max(
            (
                levels[value] + (position in operation.host_positions and value not in on_host)
                for position, value in enumerate(operation.inputs)
                if value is not None and value in levels
            ),
            default=0,
        )
        levels.update(dict.fromkeys(operation.outputs, level))
        groups[level].append(operation)
    segments = []
    wanted = set(part.outputs)
    for level in sorted(groups, reverse=True):
        produced = dict.fromkeys(value for operation in groups[level] for value in operation.outputs)
        read = dict.fromkeys(value for operation in groups[level] for value in operation.inputs if value is not None)
        inputs = tuple(value for value in read if value not in produced and constant_of(value) is None)
        outputs = tuple(value for value in produced if value in wanted)
        host_values = needed.intersection([*inputs, *on_host.intersection(produced)])
        segments.append(Segment(tuple(groups[level]), inputs, outputs, host_values, needed.intersection(outputs)))
        wanted.update(inputs)
    return segments[::-1]


def _computable_on_host(operations: Sequence[Operation], inputs: Sequence[ir.Value]) -> set[ir.Value]:
    """The values that follow from shapes, constants and small inputs alone."""
    found = {value for value in inputs if _is_declared_small(value)}
    for operation in operations:
        given = (value for value in operation.inputs if value is not None and constant_of(value) is None)
        is_formula = not operation.needs and not is_random(operation.node)
        if reads_only_shape(operation.node) or (is_formula and found.issuperset(given)):
            found.update(operation.outputs)
    return found


def _is_declared_small(value: ir.Value) -> bool:
    shape = value.shape if value.is_graph_input() else None
    return shape is not None and shape.is_static() and 0 <= math.prod(shape.numpy()) <= _SMALL_INPUT


def _needed_on_host(operations: Sequence[Operation], computable: set[ir.Value]) -> frozenset[ir.Value]:
    needed: set[ir.Value] = set()
    for operation in reversed(operations):
        is_computed_there = any(value in needed and value in computable for value in operation.outputs)
        needs_all = is_computed_there and not reads_only_shape(operation.node)
        for position, value in enumerate(operation.inputs):
            if value is not None and (needs_all or position in operation.host_positions):
                needed.add(value)
    return frozenset(value for value in needed if constant_of(value) is None)
