"""A compiled CUDA part: its segments, run one after another on one stream."""

from collections.abc import Sequence
from typing import Any

from onnx_gpu.provider import Part, RunContext
from onnx_gpu.providers.cuda.planning.segments import cut_into_segments
from onnx_gpu.providers.cuda.running.plan_cache import Statistics
from onnx_gpu.providers.cuda.running.resources import Resources
from onnx_gpu.providers.cuda.running.segment_runner import SegmentRunner
from onnx_gpu.providers.cuda.running.weights import WeightStore


class CudaPart:
    def __init__(self, part: Part, resources: Resources) -> None:
        self._part, self._resources = part, resources
        self._weights, self._statistics = WeightStore(resources), Statistics()
        self._runners = [
            SegmentRunner(segment, resources, self._weights, self._statistics) for segment in cut_into_segments(part)
        ]
        last_reader = {value: runner for runner in self._runners for value in runner.segment.inputs}
        self._last_reads = {
            runner: [
                value for value in runner.segment.inputs if last_reader[value] is runner and value not in part.outputs
            ]
            for runner in self._runners
        }

    def run(self, inputs: Sequence[Any], on_device: Sequence[bool], context: RunContext) -> list[Any]:
        resources = self._resources
        resources.unchecked.raise_finished_faults()
        values = dict(zip(self._part.inputs, inputs, strict=True))
        for_host = {value for value, stays in zip(self._part.outputs, on_device, strict=True) if not stays}
        queued = []
        with resources.device.current(), resources.run_state() as state:
            for runner in self._runners:
                segment = runner.segment
                stays = tuple(value not in for_host and value not in segment.read_back for value in segment.outputs)
                arguments = [values[value] for value in segment.inputs]
                results, work = runner.run(arguments, stays, state, context.stream or state.stream)
                values.update(zip(segment.outputs, results, strict=True))
                queued.append(work)
                for value in self._last_reads[runner]:
                    del values[value]
        for work in queued:
            if context.stream is None:
                work.wait()
            elif work.may_fail:
                resources.unchecked.add(work)
        return [values[value] for value in self._part.outputs]

    def explain(self) -> dict[str, Any]:
        segments = [runner.latest.explain() for runner in self._runners if runner.latest]
        statistics = self._statistics
        return {
            "segments": len(self._runners),
            "launches": [launch for segment in segments for launch in segment["launches"]],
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
        }
