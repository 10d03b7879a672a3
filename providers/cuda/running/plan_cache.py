"""Finds a segment's executable for a run's inputs: seen before, bound from a plan whose guards hold, or lowered."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import onnx_ir as ir

from onnx_gpu.graph.structure import describe
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.kernel_cache import KernelSource, load_kernels
from onnx_gpu.providers.cuda.planning.binding import Binding
from onnx_gpu.providers.cuda.planning.library_steps import LibraryUse
from onnx_gpu.providers.cuda.planning.plan import Plan
from onnx_gpu.providers.cuda.planning.segments import Segment
from onnx_gpu.providers.cuda.planning.signature import InputFacts, Signature, SizeHistory
from onnx_gpu.providers.cuda.running.executable import Executable, GraphKey
from onnx_gpu.providers.cuda.running.resources import Resources
from onnx_gpu.providers.cuda.running.weights import LoadedWeights, WeightStore
from onnx_gpu.providers.cuda.sizes.dim import Guards

_MAX_PLANS = 32

# A shape is captured on its second use, and only a shape still held here counts as used. So when more shapes come and
# go than this, none is captured in vain.
_MAX_EXECUTABLES = 256


@dataclass
class Statistics:
    """A part's counts since it was compiled, and the ways in which it had to degrade."""

    lowerings: int = 0
    bindings: int = 0
    captures: int = 0
    kernels: set[KernelSource] = field(default_factory=set)
    fallbacks: list[str] = field(default_factory=list)


class PlanCache:
    def __init__(self, segment: Segment, resources: Resources, weights: WeightStore, statistics: Statistics) -> None:
        self._segment, self._resources, self._weights, self._statistics = segment, resources, weights, statistics
        self._executables: OrderedDict[tuple[InputFacts, ...], Executable] = OrderedDict()
        self._plans: OrderedDict[Plan, tuple[dict[KernelSource, Any], LoadedWeights]] = OrderedDict()
        self._graph_keys: WeakValueDictionary[Hashable, GraphKey] = WeakValueDictionary()
        self._history = SizeHistory()
        self._library_use: dict[ir.Node, LibraryUse] = {}
        self._looking_up = threading.Lock()
        self._making = threading.Lock()  # apart, so that a known shape never waits for the compiler

    def executable_for(self, facts: tuple[InputFacts, ...]) -> Executable:
        if found := self._look_up(facts):
            return found
        with self._making:
            found = self._look_up(facts) or self._make(Signature(self._segment.inputs, facts))
            with self._looking_up:
                self._executables[facts] = found
                if len(self._executables) > _MAX_EXECUTABLES:
                    self._executables.popitem(last=False)
        return found

    def _look_up(self, facts: tuple[InputFacts, ...]) -> Executable | None:
        with self._looking_up:
            if found := self._executables.get(facts):
                self._executables.move_to_end(facts)
            return found

    def _make(self, signature: Signature) -> Executable:
        device = self._resources.device
        while True:
            plan = next((plan for plan in reversed(self._plans) if plan.serves(signature)), None)
            binding = Binding(plan or self._lower(signature), signature.sizes, device)
            if not binding.refusals:
                break
            self._plans.pop(binding.plan, None)
            self._use_libraries_less(binding)
        self._statistics.bindings += 1
        plan = binding.plan
        if plan not in self._plans:
            kernels = load_kernels((kernel.source for kernel in plan.kernels), device)
            self._plans[plan] = kernels, self._weights.load(plan.weights)
            self._statistics.kernels.update(kernels)
            if len(self._plans) > _MAX_PLANS:
                self._plans.popitem(last=False)
        self._plans.move_to_end(plan)
        # So one graph serves a loop's body even if a counter decides where it slices.
        graph_key = self._graph_keys.setdefault((signature.shapes, binding.frozen_by_capture()), GraphKey())
        return Executable(binding, graph_key, *self._plans[plan])

    def _lower(self, signature: Signature) -> Plan:
        self._statistics.lowerings += 1
        architecture = self._resources.device.properties.architecture
        builder = Builder(Guards(), architecture, self._resources.options.use_tf32, self._library_use)
        return Plan(self._segment, signature, self._history, builder)

    def _use_libraries_less(self, binding: Binding) -> None:
        messages = {}
        for call, refusal in binding.refusals:
            node = call.nodes[0]
            self._library_use[node] = LibraryUse.PLAIN if call.has_epilogue else LibraryUse.NONE
            outcome = "without its fused epilogue" if call.has_epilogue else "on onnx_gpu's own, slower kernel"
            message = f"{call.library} refused {describe(node)}, which runs {outcome}: {refusal}"
            self._statistics.fallbacks.append(message)
            messages[call.library] = message
        for library, message in messages.items():
            self._resources.warn_once(library, f"{message}. session.explain() lists every such node.")
