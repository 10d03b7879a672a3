"""Cuts a graph wherever the host must step in: to read a value that the device computes, or to drive an operator.

Each stretch between is a segment: it is lowered on its own, and its launches make one graph.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from onnx_gpu.ir.structure import NodeLabel, captured_values, constant_of, reads_only_shape, subgraphs
from onnx_gpu.operators.registry import Operation
from onnx_gpu.providers.cuda.planning.host_knowledge import HostKnowledge, host_inputs
from onnx_gpu.providers.cuda.planning.operations import BoundNodes, with_their_weights
from onnx_gpu.providers.cuda.planning.overflow import OverflowMonitor


@dataclass(frozen=True)
class Segment:
    operations: tuple[Operation, ...]
    inputs: tuple[ir.Value, ...]
    outputs: tuple[ir.Value, ...]
    host_values: frozenset[ir.Value]  # the inputs that the host must know, and the results that it computes itself
    read_back: frozenset[ir.Value]  # the outputs that something later needs on the host
    overflow_monitor: OverflowMonitor | None = None  # if its plans are to watch their float16 values

    @functools.cached_property
    def all_operations(self) -> tuple[Operation, ...]:
        """With those in the branches of inlined Ifs. A label's number is a position here."""
        return tuple(_with_branches(self.operations))

    def node(self, label: NodeLabel) -> ir.Node:
        return self.all_operations[label.number].node


@dataclass(frozen=True)
class HostFormula:
    """Arithmetic on a counter, a condition or a position: a segment of one operation, which seldom needs the device."""

    segment: Segment


Piece: TypeAlias = Segment | HostFormula | Operation  # the last is one that the host drives


class Branch(NamedTuple):
    operations: tuple[Operation, ...]
    results: tuple[ir.Value, ...]


@dataclass(frozen=True)
class InlinedIf(Operation):
    """An If whose condition is known when its segment is lowered. The branch taken fuses with its neighbours."""

    then_branch: Branch
    else_branch: Branch


class Cutter:
    """Cuts a part's own graph, or any nested in it."""

    def __init__(self, bound: BoundNodes, inputs: Sequence[ir.Value], overflow_monitor: OverflowMonitor | None) -> None:
        self._bound, self._overflow_monitor = bound, overflow_monitor
        self._knowledge = HostKnowledge(bound, inputs)

    def cut(self, graph: ir.Graph | None, results: Iterable[ir.Value]) -> list[Piece]:
        """The pieces in an order that they can run in. None stands for the part's own graph."""
        operations = self._bound.outermost if graph is None else self._bound.of_subgraph[graph]
        pieces: list[Piece] = []
        wanted = set(results)
        for steps, lowered in reversed(self._rounds(map(self._inline, operations))):
            if lowered:
                pieces.append(segment := self._segment(lowered, wanted))
                wanted.update(segment.inputs)
            for step in reversed(steps):
                pieces.append(_host_formula(step) if self._knowledge.is_lowered(step) else step)
                wanted.update(values_read(step))
        return pieces[::-1]

    def _inline(self, operation: Operation) -> Operation:
        if operation.node not in self._knowledge.inlined:
            return operation
        then_branch, else_branch = (
            Branch(tuple(map(self._inline, self._bound.of_subgraph[graph])), tuple(graph.outputs))
            for graph in (operation.keywords["then_branch"], operation.keywords["else_branch"])
        )
        return InlinedIf(**vars(operation), then_branch=then_branch, else_branch=else_branch)

    def _rounds(self, operations: Iterable[Operation]) -> list[tuple[list[Operation], list[Operation]]]:
        """A round is the host's steps and then one segment. Each operation joins the earliest that it can."""
        knowledge = self._knowledge
        rounds: dict[int, tuple[list[Operation], list[Operation]]] = defaultdict(lambda: ([], []))
        made_in: dict[ir.Value, int] = {}
        by_segments: set[ir.Value] = set()
        for *weights, operation in with_their_weights(operations):
            read = values_read(operation)
            is_step = not knowledge.is_lowered(operation) or (
                knowledge.only_steers(operation)
                # A segment knows the shapes of its own values without storing them.
                and not (reads_only_shape(operation.node) and by_segments.intersection(read))
            )
            asked_for = {value for each in _with_branches([operation]) for value in host_inputs(each)}
            awaited = by_segments.intersection(read if is_step else asked_for - knowledge.computed)
            number = max((made_in[value] + (value in awaited) for value in read if value in made_in), default=0)
            made_in.update(dict.fromkeys(operation.outputs, number))
            rounds[number][0 if is_step else 1].extend((*weights, operation))
            if not is_step:
                by_segments.update(operation.outputs)
        return [rounds[number] for number in sorted(rounds)]

    def _segment(self, operations: Sequence[Operation], wanted: set[ir.Value]) -> Segment:
        knowledge = self._knowledge
        produced = dict.fromkeys(value for operation in operations for value in operation.outputs)
        inputs = _variables(value for each in operations for value in values_read(each) if value not in produced)
        outputs = tuple(value for value in produced if value in wanted)
        host_values: set[ir.Value] = set()
        for operation in _with_branches(operations):
            computed = knowledge.computed.intersection(operation.outputs)
            host_values.update(host_inputs(operation), computed, *(knowledge.sources[value] for value in computed))
        read_back = frozenset(knowledge.needed.intersection(outputs))
        known = frozenset(_variables(host_values))
        return Segment(tuple(operations), inputs, outputs, known, read_back, self._overflow_monitor)


def _host_formula(operation: Operation) -> HostFormula:
    outputs = tuple(value for value in operation.outputs if value.name)
    host_values = frozenset(_variables(host_inputs(operation)))
    return HostFormula(Segment((operation,), _variables(values_read(operation)), outputs, host_values, frozenset()))


def _with_branches(operations: Iterable[Operation]) -> Iterator[Operation]:
    for operation in operations:
        yield operation
        if isinstance(operation, InlinedIf):
            yield from _with_branches((*operation.then_branch.operations, *operation.else_branch.operations))


def values_read(operation: Operation) -> list[ir.Value]:
    captured = [value for graph in subgraphs(operation.node) for value in captured_values(graph)]
    return [value for value in operation.inputs if value is not None] + captured


def _variables(values: Iterable[ir.Value]) -> tuple[ir.Value, ...]:
    return tuple(value for value in dict.fromkeys(values) if constant_of(value) is None)
