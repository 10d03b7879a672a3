"""A compiled part in mixed precision. When float16 overflows, it keeps the nodes at fault in float32 and runs again."""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any

import onnx_ir as ir

from onnx_gpu._util import picker
from onnx_gpu.errors import warn_of_fallback
from onnx_gpu.execution.provider import Part, RunContext
from onnx_gpu.ir.structure import describe
from onnx_gpu.providers.cuda.planning.overflow import NotFinite, OverflowMonitor
from onnx_gpu.providers.cuda.precision.rewrite import Conversion
from onnx_gpu.providers.cuda.running.part import CudaPart
from onnx_gpu.providers.cuda.running.resources import Resources
from onnx_gpu.providers.cuda.running.statistics import Statistics
from onnx_gpu.providers.cuda.running.weights import WeightStore
from onnx_gpu.providers.cuda.values.element_types import DType

_ArrayRun = Callable[[Sequence[Any]], Sequence[Any]]


class _Program(CudaPart):
    """The executor names the outputs by the model's values, and the converted part by their copies."""

    def __init__(
        self,
        conversion: Conversion,
        resources: Resources,
        weights: WeightStore,
        statistics: Statistics,
        monitor: OverflowMonitor | None,
    ) -> None:
        super().__init__(conversion.part, resources, weights, statistics, monitor)
        self.conversion, self.monitor = conversion, monitor
        self._copies = dict(zip(conversion.original.outputs, conversion.part.outputs, strict=True))
        self._array_runs: dict[tuple[ir.Value, ...], _ArrayRun | None] = {}

    def run(self, inputs: Sequence[Any], on_device: Sequence[bool], context: RunContext) -> list[Any]:
        if context.targets:
            targets = {self._copies[value]: target for value, target in context.targets.items()}
            context = dataclasses.replace(context, targets=targets)
        if self.monitor and self.monitor.sites:  # after an alarm, since only a run that waits can be repeated
            context = dataclasses.replace(context, waits=True)
        return super().run(inputs, on_device, context)

    def array_run(self, wanted: tuple[ir.Value, ...]) -> _ArrayRun | None:
        """The direct run, from all the part's inputs to the `wanted` outputs."""
        if wanted not in self._array_runs:
            copies = [self._copies[value] for value in wanted]
            self._array_runs[wanted] = None
            if run := self.direct_run(copies):
                arguments = picker(list(map(self.conversion.part.inputs.index, run.inputs)))
                in_order = picker(list(map(run.outputs.index, copies)))
                self._array_runs[wanted] = lambda arrays: in_order(run(arguments(arrays)))
        return self._array_runs[wanted]


class MixedPrecisionPart:
    """All its programs share their weights, so keeping a node in float32 uploads only that node's."""

    def __init__(self, part: Part, resources: Resources, dtype: DType) -> None:
        self.budget, self._statistics = resources.budget, Statistics()
        self._in_float32: _Program | None = None
        self._compile = functools.partial(
            _Program, resources=resources, weights=WeightStore(resources), statistics=self._statistics
        )
        self._recovering = threading.Lock()
        self._adopt(Conversion(part, dtype, resources.options.fp32_nodes))

    def direct_run(self, wanted: Collection[ir.Value]) -> _DirectRun | None:
        outputs = tuple(wanted)
        return (
            _DirectRun(self, self._program.conversion.original.inputs, outputs)
            if self._program.array_run(outputs)
            else None
        )

    def run(self, inputs: Sequence[Any], on_device: Sequence[bool], context: RunContext) -> list[Any]:
        return list(self._until_finite(lambda program: program.run(inputs, on_device, context), inputs, context))

    def run_arrays(self, arrays: Sequence[Any], wanted: tuple[ir.Value, ...]) -> list[Any]:
        def attempt(program: _Program) -> Sequence[Any]:
            run = program.array_run(wanted)
            assert run is not None  # casts cut no segment
            return run(arrays)

        return list(self._until_finite(attempt, arrays, None))

    def explain(self) -> dict[str, Any]:
        return self._latest.explain()

    def _adopt(self, conversion: Conversion) -> None:
        self._locating: _Program | None = None
        self._program = self._latest = self._compile(conversion, monitor=conversion.new_monitor())

    def _until_finite(
        self, attempt: Callable[[_Program], Sequence[Any]], inputs: Sequence[Any], context: RunContext | None
    ) -> Sequence[Any]:
        while True:
            program = self._latest = self._program
            try:
                return attempt(program)
            except NotFinite:
                pass
            with self._recovering:
                if program is not self._program or self._keep_culprits(inputs, context or RunContext()):
                    continue
                # No node is at fault, as when an input is not finite. Only float32 is then sure to be right.
                program = self._in_float32 = self._in_float32 or self._compile(
                    program.conversion.in_float32(), monitor=None
                )
            self._latest = program
            return attempt(program)

    def _keep_culprits(self, inputs: Sequence[Any], context: RunContext) -> bool:
        """Whether any node overflows for these inputs. All that do are float32 from now on."""
        conversion, culprits = self._program.conversion, []
        locating = self._locating = self._locating or self._compile(
            conversion, monitor=conversion.new_monitor(locates=True)
        )
        while found := _overflowing_nodes(locating, inputs, context):
            culprits += found
            conversion = conversion.keeping(found)
            locating = self._compile(conversion, monitor=conversion.new_monitor(locates=True))
        if culprits:
            self._adopt(conversion)
            message = (
                f"float16 overflowed, so these nodes run in float32 from now on: {', '.join(map(describe, culprits))}"
            )
            self._statistics.fallbacks.append(message)
            warn_of_fallback(f"{message}. The CUDA option fp32_nodes keeps them so from the start.")
        return bool(culprits)


def _overflowing_nodes(program: _Program, inputs: Sequence[Any], context: RunContext) -> list[ir.Node]:
    """From a run that writes to nothing of the caller's."""
    if program.monitor is None:  # every node is float32 by now
        return []
    program.monitor.sites = []
    try:
        on_device = [True] * len(program.conversion.part.outputs)
        program.run(inputs, on_device, RunContext(context.stream, check_stop=context.check_stop, waits=True))
    except NotFinite:
        if not program.monitor.sites:
            raise  # an input is the result of a run that failed
    return program.conversion.culprits(program.monitor.sites)


@dataclasses.dataclass(frozen=True)
class _DirectRun:
    part: MixedPrecisionPart
    inputs: Sequence[ir.Value]
    outputs: tuple[ir.Value, ...]

    def __call__(self, arrays: Sequence[Any]) -> list[Any]:
        return self.part.run_arrays(arrays, self.outputs)
