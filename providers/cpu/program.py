"""A part as a flat list of steps over numbered slots, so that a run looks nothing up."""

import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir

from onnx_gpu._util import slicer
from onnx_gpu.errors import OnnxGpuError
from onnx_gpu.execution.provider import CPU, Part, RunContext
from onnx_gpu.ir.structure import constant_of, element_reader_count
from onnx_gpu.ir.types import has_type, type_of
from onnx_gpu.operators.control_flow import Subgraph
from onnx_gpu.operators.failures import OPERATOR_ERRORS, node_failure
from onnx_gpu.operators.randomness import node_seed
from onnx_gpu.operators.registry import Operation
from onnx_gpu.providers.cpu.arrays import HALF_TYPES, to_precision_of, widened
from onnx_gpu.providers.cpu.lifetimes import Access, releases
from onnx_gpu.providers.cpu.registry import fresh, operators, specializes, widens
from onnx_gpu.providers.cpu.specialization import with_kept_kernels

_ABSENT = 0  # the slot that an omitted input reads

# The context of a run that may be stopped or is profiled. Subgraphs find it here, so that no step has to pass it on.
_watched: ContextVar[RunContext | None] = ContextVar("watched", default=None)

_Result: TypeAlias = tuple[int, int, np.dtype[Any] | None]  # position, slot, and the element type of a tensor


class _Step(NamedTuple):
    node: ir.Node
    function: Callable[..., Any]
    read: Callable[[list[Any]], Sequence[Any]]  # from the slots to the arguments
    results: tuple[_Result, ...]
    freed: tuple[int, ...]


class Program:
    """A run keeps its values to itself, so any number of threads may run it."""

    def __init__(self, part: Part) -> None:
        builder = _Builder(part)
        self._steps, self._initial = builder.steps(), builder.initial
        self._inputs, self._outputs = builder.inputs, builder.outputs

    def __len__(self) -> int:
        return len(self._steps)

    def run_in(self, context: RunContext, inputs: Sequence[Any]) -> list[Any]:
        watched = context if context.check_stop or context.profiler else None
        if watched is _watched.get():
            return self.run(inputs)
        token = _watched.set(watched)
        try:
            return self.run(inputs)
        finally:
            _watched.reset(token)

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        slots = self._initial.copy()
        for slot, value in zip(self._inputs, inputs, strict=True):
            slots[slot] = value
        context = _watched.get()
        steps = self._steps if context is None else _watch(self._steps, slots, context)
        for node, function, read, results, freed in steps:
            try:
                returned = function(*read(slots))
                if not isinstance(returned, tuple):
                    returned = (returned,)
                for position, slot, dtype in results:
                    slots[slot] = returned[position] if dtype is None else np.asarray(returned[position], dtype)
            except OnnxGpuError:
                raise  # from a subgraph, and it names its own node
            except OPERATOR_ERRORS as error:
                shapes = [getattr(argument, "shape", None) for argument in read(slots)[: len(node.inputs)]]
                raise node_failure(node, shapes, error) from error
            del returned
            for slot in freed:
                slots[slot] = None
        return [slots[slot] for slot in self._outputs]


def _watch(steps: Sequence[_Step], slots: list[Any], context: RunContext) -> Iterator[_Step]:
    """The steps, with a check before the first and after each. The caller runs one before it asks for the next."""
    check_stop, profiler = context.check_stop or (lambda: None), context.profiler
    check_stop()
    for step in steps:
        if profiler and profiler.is_recording and not isinstance(step.function, _Conversion):
            inputs, start_ns = step.read(slots)[: len(step.node.inputs)], time.perf_counter_ns()
            yield step
            profiler.record_nodes([step.node], CPU, start_ns, inputs, [slots[slot] for _, slot, _ in step.results])
        else:
            yield step
        check_stop()


class _Draft(NamedTuple):
    """A step before lifetimes are known."""

    node: ir.Node
    function_given_spare: Callable[[tuple[int, ...]], Callable[..., Any]]
    arguments: tuple[int, ...]
    results: tuple[_Result, ...]
    is_fresh: bool


class _Builder:
    def __init__(self, part: Part) -> None:
        self._drafts: list[_Draft] = []
        self.initial: list[Any] = [None]
        self._slots: dict[tuple[ir.Value, bool], int] = {}  # by value, and whether it is the widened form
        self._to_be_rounded: set[ir.Value] = set()  # before the first reader of the widened form
        self.inputs = [self._new_slot(value, False) for value in part.inputs]
        for node in part.nodes:
            self._add(operators.bind(node))
        self.outputs = [self._slot(value) for value in part.outputs]

    def steps(self) -> list[_Step]:
        accesses = [
            Access(each.arguments, [slot for _, slot, _ in each.results], each.is_fresh) for each in self._drafts
        ]
        kept = {_ABSENT, *self.outputs, *(slot for slot, content in enumerate(self.initial) if content is not None)}
        return [
            _Step(draft.node, draft.function_given_spare(spare), slicer(draft.arguments), draft.results, freed)
            for draft, (freed, spare) in zip(self._drafts, releases(accesses, kept), strict=True)
        ]

    def _add(self, operation: Operation) -> None:
        node, widening = operation.node, operation.function in widens
        bodies = _compile_subgraphs(operation)
        arguments = [self._slot(value, widening and _is_half(value)) for value in operation.inputs]
        arguments += [self._slot(value) for body in bodies.values() for value in body.captured]
        results = []
        for position, value in enumerate(node.outputs):
            if has_type(value):
                is_wide = widening and _is_half(value)
                results.append((position, self._new_slot(value, is_wide), _stored_dtype(value, is_wide)))
                if is_wide and element_reader_count(value) > 1:
                    self._to_be_rounded.add(value)
        function = functools.partial(_function, operation, bodies)
        self._drafts.append(_Draft(node, function, tuple(arguments), tuple(results), operation.function in fresh))

    def _slot(self, value: ir.Value | None, is_wide: bool = False) -> int:
        """A 16-bit float that so far exists only in its other form is converted here, once for all its readers."""
        if value is None:
            return _ABSENT
        if is_wide and value in self._to_be_rounded:
            self._to_be_rounded.remove(value)
            return self._add_conversion(value, True, True, _Conversion(to_precision_of, type_of(value).leaf_dtype))
        if (value, is_wide) in self._slots:
            return self._slots[value, is_wide]
        if (constant := constant_of(value)) is not None:
            constant = widened(constant) if is_wide else constant
            constant.flags.writeable = False
            return self._new_slot(value, is_wide, constant)
        return self._add_conversion(value, not is_wide, is_wide, _Conversion(np.asarray))

    def _add_conversion(self, value: ir.Value, was_wide: bool, is_wide: bool, conversion: "_Conversion") -> int:
        source, slot = self._slots[value, was_wide], self._new_slot(value, is_wide)
        blamed = value.producer() or value.consumers()[0]
        results = ((0, slot, _stored_dtype(value, is_wide)),)
        self._drafts.append(_Draft(blamed, lambda spare: conversion, (source,), results, is_fresh=True))
        return slot

    def _new_slot(self, value: ir.Value, is_wide: bool, content: Any = None) -> int:
        slot = self._slots[value, is_wide] = len(self.initial)
        self.initial.append(content)
        return slot


class _Conversion(functools.partial[Any]):
    """A step that is no node. Storing its result gives that the type of its slot."""


def _compile_subgraphs(operation: Operation) -> dict[str, Subgraph]:
    """As yet each has captured the graph's values, and not a run's."""
    bodies = {}
    for name, graph in operation.keywords.items():
        if isinstance(graph, ir.Graph):
            part = Part.of_subgraph(graph)
            bodies[name] = Subgraph(graph, Program(part).run, list(part.inputs[len(graph.inputs) :]))
    return bodies


def _function(operation: Operation, bodies: Mapping[str, Subgraph], spare: tuple[int, ...]) -> Callable[..., Any]:
    """The operator as a function of its inputs, and then of what each subgraph captures."""
    keywords = dict(operation.keywords)
    if "generator" in operation.needs:
        keywords["generator"] = np.random.default_rng(node_seed(operation.node))
    if "spare" in operation.needs:
        keywords["spare"] = spare
    function = functools.partial(operation.function, **keywords) if keywords else operation.function
    if operation.function in specializes:
        varying = [at for at, value in enumerate(operation.inputs) if value is not None and constant_of(value) is None]
        return with_kept_kernels(function, varying, operation.host_positions)
    return functools.partial(_call_with_bodies, function, len(operation.inputs), bodies) if bodies else function


def _call_with_bodies(function: Callable[..., Any], count: int, bodies: Mapping[str, Subgraph], *arguments: Any) -> Any:
    captured = iter(arguments[count:])
    subgraphs = {
        name: Subgraph(body.graph, body.program, [next(captured) for _ in body.captured])
        for name, body in bodies.items()
    }
    return function(*arguments[:count], **subgraphs)


def _stored_dtype(value: ir.Value, is_wide: bool) -> np.dtype[Any] | None:
    """None for a value that is no tensor."""
    found = type_of(value)
    return np.dtype(np.float32) if is_wide else found.dtype if found.kind == "tensor" else None


def _is_half(value: ir.Value | None) -> bool:
    return value is not None and type_of(value).kind == "tensor" and type_of(value).dtype in HALF_TYPES
