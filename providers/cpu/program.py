"""A part as a flat list of steps over numbered slots, so that a run looks nothing up."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_gpu.errors import OnnxGpuError
from onnx_gpu.graph.structure import constant_of
from onnx_gpu.graph.types import has_type, type_of
from onnx_gpu.operators.failures import OPERATOR_ERRORS, node_failure
from onnx_gpu.operators.registry import Operation
from onnx_gpu.operators.seeds import node_seed
from onnx_gpu.provider import Part
from onnx_gpu.providers.cpu.precision import HALF_TYPES, is_widening, widened
from onnx_gpu.providers.cpu.registry import operators

_ABSENT = 0  # the slot that an omitted input reads


class _Step(NamedTuple):
    node: ir.Node
    function: Callable[..., Any]
    arguments: tuple[int, ...]
    results: tuple[tuple[int, int, np.dtype[Any] | None], ...]  # position, slot, and the element type of a tensor
    freed: list[int]


class Program:
    """It never changes once built, so any number of threads may run it."""

    def __init__(self, part: Part) -> None:
        builder = _Builder(part)
        self._steps, self._initial = builder.steps, builder.initial
        self._inputs, self._outputs = builder.inputs, builder.outputs

    def __len__(self) -> int:
        return len(self._steps)

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        slots = self._initial.copy()
        for slot, value in zip(self._inputs, inputs, strict=True):
            slots[slot] = value
        for node, function, arguments, results, freed in self._steps:
            try:
                returned = function(*[slots[slot] for slot in arguments])
                if not isinstance(returned, tuple):
                    returned = (returned,)
                for position, slot, dtype in results:
                    slots[slot] = returned[position] if dtype is None else np.asarray(returned[position], dtype)
            except OnnxGpuError:
                raise  # from a subgraph, and it names its own node
            except (*OPERATOR_ERRORS, MemoryError) as error:
                shapes = [getattr(slots[slot], "shape", None) for slot in arguments[: len(node.inputs)]]
                raise node_failure(node, shapes, error) from error
            del returned
            for slot in freed:
                slots[slot] = None
        return [slots[slot] for slot in self._outputs]


@dataclass(frozen=True)
class Subgraph:
    """A graph attribute, together with what it reads from the graphs around it in this run."""

    graph: ir.Graph
    program: Program
    captured: Sequence[Any]

    def __call__(self, *inputs: Any) -> list[Any]:
        return self.program.run([*inputs, *self.captured])


class _Builder:
    def __init__(self, part: Part) -> None:
        self.steps: list[_Step] = []
        self.initial: list[Any] = [None]
        self._slots: dict[tuple[ir.Value, bool], int] = {}  # by value, and whether it is the widened form
        self.inputs = [self._new_slot(value, False) for value in part.inputs]
        operations = [operators.bind(node) for node in part.nodes]
        bodies = [_compile_subgraphs(operation) for operation in operations]
        self._read_as_declared: set[ir.Value | None] = set(part.outputs)
        for operation, its_bodies in zip(operations, bodies, strict=True):
            if not is_widening(operation.function):
                self._read_as_declared.update(operation.inputs, *(body.captured for body in its_bodies.values()))
        for operation, its_bodies in zip(operations, bodies, strict=True):
            self._add(operation, its_bodies)
        self.outputs = [self._slot(value) for value in part.outputs]
        self._free_at_last_use()

    def _add(self, operation: Operation, bodies: Mapping[str, "_Body"]) -> None:
        node, widening = operation.node, is_widening(operation.function)
        arguments = [
            self._widened_slot(value, node) if widening and value and _is_half(value) else self._slot(value)
            for value in operation.inputs
        ]
        arguments += [self._slot(value) for body in bodies.values() for value in body.captured]
        results = []
        for position, value in enumerate(node.outputs):
            if has_type(value):
                stays_wide = widening and _is_half(value) and value not in self._read_as_declared
                dtype = np.dtype(np.float32) if stays_wide else _tensor_dtype(value)
                results.append((position, self._new_slot(value, stays_wide), dtype))
        self.steps.append(_Step(node, _function(operation, bodies), tuple(arguments), tuple(results), []))

    def _slot(self, value: ir.Value | None) -> int:
        if value is None:
            return _ABSENT
        if (value, False) not in self._slots:
            constant = constant_of(value)
            assert constant is not None, f"{value.name!r} is read before it is computed"
            self._new_slot(value, False, constant)
        return self._slots[value, False]

    def _widened_slot(self, value: ir.Value, reader: ir.Node) -> int:
        if (value, True) not in self._slots:
            if (constant := constant_of(value)) is not None:
                constant = widened(constant)
                constant.flags.writeable = False
                self._new_slot(value, True, constant)
            else:
                result = (0, self._new_slot(value, True), None)
                self.steps.append(_Step(reader, widened, (self._slot(value),), (result,), []))
        return self._slots[value, True]

    def _new_slot(self, value: ir.Value, is_wide: bool, content: Any = None) -> int:
        slot = self._slots[value, is_wide] = len(self.initial)
        self.initial.append(content)
        return slot

    def _free_at_last_use(self) -> None:
        kept = {_ABSENT, *self.outputs, *(slot for slot, content in enumerate(self.initial) if content is not None)}
        for step in reversed(self.steps):
            step.freed.extend({*step.arguments, *(slot for _, slot, _ in step.results)} - kept)
            kept.update(step.freed)


class _Body(NamedTuple):
    graph: ir.Graph
    program: Program
    captured: tuple[ir.Value, ...]


def _compile_subgraphs(operation: Operation) -> dict[str, _Body]:
    bodies = {}
    for name, graph in operation.keywords.items():
        if isinstance(graph, ir.Graph):
            part = Part.of_subgraph(graph)
            bodies[name] = _Body(graph, Program(part), part.inputs[len(graph.inputs) :])
    return bodies


def _function(operation: Operation, bodies: Mapping[str, _Body]) -> Callable[..., Any]:
    """The operator as a function of its inputs, and then of what each subgraph captures."""
    keywords = dict(operation.keywords)
    if "generator" in operation.needs:
        keywords["generator"] = np.random.default_rng(node_seed(operation.node))
    function = functools.partial(operation.function, **keywords) if keywords else operation.function
    return functools.partial(_call_with_subgraphs, function, len(operation.inputs), bodies) if bodies else function


def _call_with_subgraphs(function: Callable[..., Any], count: int, bodies: Mapping[str, _Body], *arguments: Any) -> Any:
    captured = iter(arguments[count:])
    subgraphs = {
        name: Subgraph(body.graph, body.program, [next(captured) for _ in body.captured])
        for name, body in bodies.items()
    }
    return function(*arguments[:count], **subgraphs)


def _tensor_dtype(value: ir.Value) -> np.dtype[Any] | None:
    found = type_of(value)
    return found.dtype if found.kind == "tensor" else None


def _is_half(value: ir.Value) -> bool:
    dtype = _tensor_dtype(value)
    return dtype is not None and dtype in HALF_TYPES
