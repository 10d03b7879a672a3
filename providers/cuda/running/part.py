"""A compiled CUDA part: its segments and the host's steps between them, run one after another on one stream."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from onnx_gpu.execution.provider import Part, RunContext
from onnx_gpu.execution.stopping import ctrl_c_deferred
from onnx_gpu.providers.cuda.planning.binding import Binding
from onnx_gpu.providers.cuda.planning.description import refusals_and_crossings
from onnx_gpu.providers.cuda.planning.overflow import OverflowMonitor
from onnx_gpu.providers.cuda.running.program import ProgramBuilder
from onnx_gpu.providers.cuda.running.resources import Resources
from onnx_gpu.providers.cuda.running.run import Run
from onnx_gpu.providers.cuda.running.statistics import Statistics
from onnx_gpu.providers.cuda.running.weights import WeightStore


class CudaPart:
    def __init__(
        self,
        part: Part,
        resources: Resources,
        weights: WeightStore,
        statistics: Statistics,
        monitor: OverflowMonitor | None = None,
    ) -> None:
        self._part, self._resources = part, resources
        self.budget = resources.budget
        self._weights, self._statistics = weights, statistics
        self._programs = ProgramBuilder(part, resources, weights, statistics, monitor)
        self.gives_fresh_outputs = self._programs.outermost.is_one_segment

    def run(
        self, inputs: Sequence[Any], on_device: Sequence[bool], context: RunContext, defers_ctrl_c: bool = False
    ) -> list[Any]:
        resources, programs = self._resources, self._programs
        if programs.has_loops and not defers_ctrl_c:
            with ctrl_c_deferred(context.check_stop) as check_stop:
                return self.run(inputs, on_device, dataclasses.replace(context, check_stop=check_stop), True)
        with resources.device.current():
            state = resources.take_state()
            try:
                run = Run(resources, self._statistics, state, context)
                results = programs.outermost.run(inputs, run, tuple(on_device), context.unwanted, context.targets)
                if not self.gives_fresh_outputs:
                    results = programs.constants.unshared(results, run)
            finally:
                resources.give_back(state)
        self._statistics.latest_activity = run.activity
        if run.last_work and (context.stream is None or context.waits or not all(on_device)):
            run.last_work.wait()
        elif run.last_work and run.last_work.may_fail:
            resources.unchecked.add(run.last_work)
        return results

    def explain(self) -> dict[str, Any]:
        """A body's launches are listed once, however often it ran, and those of a branch only if it was taken."""
        segments: list[dict[str, Any]] = []
        launches: list[dict[str, Any]] = []
        for entry in self._statistics.latest_activity.values():
            if isinstance(entry, Binding):
                segments.append(entry.explain())
                launches += segments[-1]["launches"]
            else:
                launches.append(entry)
        statistics = self._statistics
        return {
            "segments": self._programs.segment_count,
            "launches": launches,
            "memory": {
                **{
                    name: max((segment[name] for segment in segments), default=0)
                    for name in ("slab_bytes", "peak_live_bytes", "workspace_bytes")
                },
                "weight_bytes": self._weights.nbytes,
            },
            "guards": sum(segment["guards"] for segment in segments),
            "lowerings": statistics.lowerings,
            "bindings": statistics.bindings,
            "kernels": len(statistics.kernels),
            "captures": statistics.captures,
            "fallbacks": list(statistics.fallbacks),
            **refusals_and_crossings(segments, self._part),
        }
