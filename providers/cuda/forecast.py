"""Plans for a GPU that need not be there, for `onnx-gpu explain`. Nothing here touches a driver or a library.

The program is the real one. But its segments are only planned, and the CPU provider computes the values between them.
"""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
import onnx_ir as ir

from onnx_gpu.device.arena import align
from onnx_gpu.device.device import Device
from onnx_gpu.execution.provider import CompiledPart, Part, RunContext
from onnx_gpu.graph.partitioner import make_parts
from onnx_gpu.ir.structure import describe
from onnx_gpu.operators.registry import Operation
from onnx_gpu.providers.cpu.arrays import ArrayStorage
from onnx_gpu.providers.cpu.provider import CpuProvider
from onnx_gpu.providers.cuda.choices import Choices
from onnx_gpu.providers.cuda.options import CudaOptions
from onnx_gpu.providers.cuda.planning.binding import Binder, Binding
from onnx_gpu.providers.cuda.planning.call_groups import CallGroups
from onnx_gpu.providers.cuda.planning.misses import FIRST_RUN
from onnx_gpu.providers.cuda.planning.overflow import OverflowMonitor
from onnx_gpu.providers.cuda.planning.segments import Segment
from onnx_gpu.providers.cuda.planning.signature import Signature, SizeHistory
from onnx_gpu.providers.cuda.precision.rewrite import Conversion
from onnx_gpu.providers.cuda.provider import CudaFrontEnd
from onnx_gpu.providers.cuda.running.planner import Planner
from onnx_gpu.providers.cuda.running.program import ProgramBuilder
from onnx_gpu.providers.cuda.running.run import Run
from onnx_gpu.providers.cuda.running.statistics import Statistics
from onnx_gpu.providers.cuda.target import Target


class CannotCompute(Exception):
    """The text names a node that only CUDA runs."""


class ForecastProvider(CudaFrontEnd):
    def __init__(self, options: Mapping[str, Any], architecture: int) -> None:
        self._parsed, self._history = CudaOptions.parse(options), SizeHistory()
        self._target = Target.typical(architecture, self._parsed.use_tf32)
        super().__init__(self._parsed, self._target)

    def compile(self, part: Part) -> CompiledPart:
        if self._narrow_type is None:
            return ForecastPart(part, self._target, Choices.of(self._parsed), self._history, None)
        conversion = Conversion(part, self._narrow_type, self._parsed.fp32_nodes)
        return ForecastPart(
            conversion.part, self._target, Choices.of(self._parsed), self._history, conversion.new_monitor()
        )


class ForecastPart:
    """It is also its program's `Run`, in which every tensor is an array."""

    check_stop = profiler = node_name = None
    on_host = staticmethod(np.asarray)

    def __init__(
        self, part: Part, target: Target, choices: Choices, history: SizeHistory, monitor: OverflowMonitor | None
    ) -> None:
        self._part, self.target, self.history, self.statistics = part, target, history, Statistics()
        self.choices = choices
        self.programs = ProgramBuilder(
            part, monitor, history, _PlannedSegment, lambda _, array: array, lambda _: ArrayStorage()
        )
        self.values: dict[ir.Value, Any] = {}  # the latest of each
        self.weights: dict[object, int] = {}  # their bytes
        self.uncomputed: object = None

    def run(self, inputs: Sequence[Any], on_device: Sequence[bool], context: RunContext) -> list[Any]:
        """If no output is wanted, it computes no more than planning needs. For a single segment, that is nothing."""
        program = self.programs.outermost
        self.uncomputed = program.last_step if len(context.unwanted) == len(on_device) else None
        return program.run(inputs, cast(Run, self))

    def explain(self) -> dict[str, Any]:
        """What only a library or a run can tell is None."""
        report = self.statistics.explain(self._part, self.programs.segment_count, sum(self.weights.values()))
        report["memory"]["workspace_bytes"] = None
        return report | dict.fromkeys(("bindings", "captures", "fallbacks"))


class _PlannedSegment:
    """It is planned when it is first reached, so a loop's body has the shapes of its first iteration."""

    def __init__(self, segment: Segment) -> None:
        self.segment, self.inputs, self.outputs = segment, segment.inputs, segment.outputs
        self._binding: Binding | None = None
        self._on_cpu: tuple[Part, CompiledPart] | None = None

    def run(self, inputs: Sequence[Any], destinations: object, run: Any, targets: object = None) -> list[Any]:
        binding = self._binding = self._binding or self._plan(list(map(np.asarray, inputs)), run)
        if self is run.uncomputed:
            return [None] * len(self.outputs)
        trims = {count: trim for count, trim in run.programs.bound.trims.items() if count in self.outputs}
        part, compiled = self._on_cpu = self._on_cpu or self._compile_for_cpu(trims)
        values = run.values
        values.update(zip(self.inputs, inputs, strict=True))
        results = compiled.run([values[value] for value in part.inputs], [False] * len(part.outputs), RunContext())
        values.update(zip(part.outputs, results, strict=True))
        # Where the CPU gives a trimmed result, the next segment takes a count, and a tensor of the largest size.
        for count, trim in trims.items():
            values[count] = np.array([values[trim.outputs[0]].shape[trim.function.keywords["axes"][0]]], np.int64)
            for padded, trimmed in zip(trim.inputs[1:], trim.outputs, strict=True):
                shape = binding.output_shapes[self.outputs.index(padded)]
                values[padded] = np.broadcast_to(np.zeros((), values[trimmed].dtype), shape)
        return [values[value] for value in self.outputs]

    def _plan(self, arrays: Sequence[Any], part: ForecastPart) -> Binding:
        segment, statistics = self.segment, part.statistics
        contents = tuple(
            (at, arrays[at].tobytes()) for at, each in enumerate(self.inputs) if each in segment.host_values
        )
        signature = Signature(self.inputs, (tuple(array.shape for array in arrays), contents, (), ()))
        planner = Planner(segment, part.history, part.target, statistics, uses_cache=False)
        plan = planner.plan_for(signature, part.choices, FIRST_RUN)
        no_calls = CallGroups((), (), cast(Device, None), 0)
        binding = statistics.latest_activity[self] = Binding(Binder(plan, segment, no_calls, part.target, 0), signature)
        statistics.kernels.update(kernel.source for kernel in binding.kernels)
        part.weights |= {each.recipe if each.is_shared else each: align(binding.nbytes(each)) for each in plan.weights}
        return binding

    def _compile_for_cpu(self, trims: Mapping[ir.Value, Operation]) -> tuple[Part, CompiledPart]:
        provider = CpuProvider({}, threads=0)
        nodes = [operation.node for operation in self.segment.operations if operation.node.outputs]
        for node in nodes:
            if reason := provider.supports(node):
                raise CannotCompute(f"the CPU provider cannot compute {describe(node)}: {reason}")
        (part,) = make_parts([nodes], [*self.outputs, *(each for trim in trims.values() for each in trim.outputs)])
        return part, provider.compile(part)
