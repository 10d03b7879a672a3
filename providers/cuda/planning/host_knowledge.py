"""Which values the host must know, and which of those it can work out without asking the device.

All of this is about speed. At run time any tensor may be an array or be on the device, and is moved if it must be.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeAlias

import onnx_ir as ir

from onnx_gpu._util import reachable
from onnx_gpu.ir.structure import constant_of, is_operator, reads_only_shape, subgraphs
from onnx_gpu.ir.types import type_of
from onnx_gpu.operators.registry import Operation
from onnx_gpu.operators.schemas import is_random
from onnx_gpu.providers.cuda.planning.operations import BoundNodes

# A model input declared with at most this many elements may take part in shape arithmetic.
_SMALL_INPUT = 8

MAX_STEERING_ELEMENTS = 64  # the host takes one element at a time, so a condition over more is left to the device

_Sources: TypeAlias = dict[ir.Value, Sequence[ir.Value]]


class HostKnowledge:
    """Covers a part and all its subgraphs, since a value may be made in one graph and needed in another."""

    def __init__(self, bound: BoundNodes, inputs: Sequence[ir.Value]) -> None:
        self._bound = bound
        formulas: _Sources = {value: () for value in inputs if _is_declared_small(value)}
        selections: _Sources = {}
        handed_over: _Sources = {}
        for operation in bound.all:
            if is_operator(operation.node, "If"):
                selections |= _selections(operation)
            elif operation.node in bound.host_driven:
                handed_over |= _handed_over(operation)
            else:
                formulas |= _formulas(operation)

        self.sources = formulas | selections | handed_over
        self._computable = _grounded(self.sources)

        large = {value for operation in bound.all if _may_be_large(operation) for value in operation.outputs}
        self._guardable = _grounded({v: each for v, each in (formulas | selections).items() if v not in large})
        self.inlined: set[ir.Node] = set()
        for operation in bound.all:
            if is_operator(operation.node, "If") and self._can_be_inlined(operation):
                self.inlined.add(operation.node)

        # Control flow passes a need on even where the device has the value, so that its producer reads it back.
        computable_sources = {value: self.sources[value] for value in self._computable}
        asked_for = (value for operation in bound.all for value in _asked_for(operation))
        self.needed = _with_sources(asked_for, selections | handed_over | computable_sources)
        self.computed = self.needed & self._computable

        lowered = {value for operation in bound.all if self.is_lowered(operation) for value in operation.outputs}
        within_segments = {value: self.sources[value] for value in self.computed & lowered}
        self._symbolic = _with_sources(self._asked_for_by_lowering(), within_segments)

    def is_lowered(self, operation: Operation) -> bool:
        return operation.node in self.inlined or operation.node not in self._bound.host_driven

    def only_steers(self, operation: Operation) -> bool:
        """Whether it is arithmetic on counters, conditions or positions, which no plan has to follow symbolically."""
        return not self.computed.isdisjoint(operation.outputs) and self._symbolic.isdisjoint(operation.outputs)

    def _can_be_inlined(self, operation: Operation) -> bool:
        """Whether the condition can be a guard of one segment that has both branches in full."""
        if _on_device(operation.inputs, self._guardable) or not all(map(_is_tensor, operation.outputs)):
            return False
        inner = self._inner_operations(operation.node)
        produced = {value for each in inner for value in each.outputs}
        read_back = (value for each in inner for value in _on_device(host_inputs(each), self._computable))
        return all(map(self.is_lowered, inner)) and produced.isdisjoint(read_back)

    def _inner_operations(self, node: ir.Node) -> list[Operation]:
        direct = [operation for graph in subgraphs(node) for operation in self._bound.of_subgraph[graph]]
        return direct + [inner for operation in direct for inner in self._inner_operations(operation.node)]

    def _asked_for_by_lowering(self) -> Iterable[ir.Value]:
        for operation in self._bound.all:
            if operation.node in self.inlined:
                whole = [operation, *self._inner_operations(operation.node)]
                yield from host_inputs(operation)
                yield from (value for each in whole for value in each.outputs if value in self.computed)
            elif self.is_lowered(operation) and self.computed.isdisjoint(operation.outputs):
                yield from host_inputs(operation)


def host_inputs(operation: Operation) -> list[ir.Value]:
    inputs = enumerate(operation.inputs)
    return [value for position, value in inputs if value is not None and position in operation.host_positions]


def _asked_for(operation: Operation) -> list[ir.Value]:
    next_condition = operation.keywords["body"].outputs[:1] if is_operator(operation.node, "Loop") else ()
    return [*host_inputs(operation), *next_condition]


def _formulas(operation: Operation) -> _Sources:
    if reads_only_shape(operation.node):
        return dict.fromkeys(operation.outputs, ())
    # A reduction needs the builder only to choose among formulas. Exporters count elements by a ReduceProd of sizes.
    is_reduction = not operation.node.domain and operation.node.op_type.startswith(("Reduce", "Arg"))
    if (operation.needs and not is_reduction) or is_random(operation.node):
        return {}
    return dict.fromkeys(operation.outputs, tuple(value for value in operation.inputs if value is not None))


def _selections(operation: Operation) -> _Sources:
    alternatives = zip(*(graph.outputs for graph in subgraphs(operation.node)), strict=True)
    return dict(zip(operation.outputs, alternatives, strict=False))


def _handed_over(operation: Operation) -> _Sources:
    """What the host gives to a body or takes from it unchanged, and what it makes itself."""
    node = operation.node
    if is_operator(node, "SequenceLength", "OptionalHasElement"):
        return dict.fromkeys(operation.outputs, ())
    if is_operator(node, "Loop"):
        body = operation.keywords["body"]
        counter, condition, *carried = body.inputs
        states = zip(operation.inputs[2:], carried, body.outputs[1:], operation.outputs, strict=False)
        return {counter: (), condition: (), **_carried(states)}
    if is_operator(node, "Scan") and (node.version or 0) >= 9:
        body, initial = operation.keywords["body"], operation.inputs[: -operation.keywords["num_scan_inputs"]]
        return _carried(zip(initial, body.inputs, body.outputs, operation.outputs, strict=False))
    return {}


def _carried(states: Iterable[tuple[ir.Value | None, ir.Value, ir.Value, ir.Value]]) -> _Sources:
    """Only counters and flags: a state of floats is the loop's real work, however small it starts."""
    return {
        value: (initial, after)
        for initial, before, after, final in states
        if initial is not None and _is_tensor(before) and type_of(before).leaf_dtype.kind in "biu"
        for value in (before, final)
    }


def _grounded(sources: _Sources) -> set[ir.Value]:
    """The values that depend on nothing but constants and one another. A loop's state may depend on itself."""
    dependants: dict[ir.Value, list[ir.Value]] = defaultdict(list)
    for value, own_sources in sources.items():
        for source in own_sources:
            dependants[source].append(value)
    return sources.keys() - _with_sources(_on_device(dependants, sources), dependants)


def _with_sources(values: Iterable[ir.Value], sources: Mapping[ir.Value, Sequence[ir.Value]]) -> set[ir.Value]:
    found = reachable(values, lambda value: sources.get(value, ()) if constant_of(value) is None else ())
    return {value for value in found if constant_of(value) is None}


def _on_device(values: Iterable[ir.Value | None], on_host: Collection[ir.Value]) -> list[ir.Value]:
    return [value for value in values if value is not None and value not in on_host and constant_of(value) is None]


def _may_be_large(operation: Operation) -> bool:
    """Lowering would go through all the elements on the host, where a host formula can leave them to the device."""
    constants = (array for array in map(constant_of, operation.inputs) if array is not None)
    generates = is_operator(operation.node, "Range", "ConstantOfShape", "Expand", "Tile")
    return generates or any(array.size > MAX_STEERING_ELEMENTS for array in constants)


def _is_tensor(value: ir.Value) -> bool:
    return not value.name or type_of(value).kind == "tensor"


def _is_declared_small(value: ir.Value) -> bool:
    shape = value.shape if value.is_graph_input() and _is_tensor(value) else None
    return shape is not None and shape.is_static() and 0 <= math.prod(shape.numpy()) <= _SMALL_INPUT
