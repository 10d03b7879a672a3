"""A model planned for a GPU that need not be there: what `session.explain()` would say on it, and what to build."""

import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from onnx_gpu.device.device import OLDEST_ARCHITECTURE, get_device
from onnx_gpu.errors import InvalidArgument
from onnx_gpu.execution.provider import CUDA, Provider, RunContext
from onnx_gpu.ir.structure import all_graphs, subgraphs
from onnx_gpu.model.loader import LoadedModel
from onnx_gpu.providers.cpu.provider import CpuProvider
from onnx_gpu.providers.cuda.forecast import CannotPlan, ForecastPart, ForecastProvider
from onnx_gpu.providers.cuda.options import CudaOptions
from onnx_gpu.providers.cuda.target import CARDS, Target
from onnx_gpu.session.compiled_model import compile_graph
from onnx_gpu.session.explain import explain
from onnx_gpu.session.options import GraphOptimizationLevel, SessionOptions, disabled_optimizers
from onnx_gpu.session.provider_selection import provider_class
from onnx_gpu.tools.terminal import ShowProgress

_DEFAULT_ARCHITECTURE = "sm_90"

_LIBRARIES = "The libraries' workspace, and whether cuBLASLt or cuDNN would refuse a call, are known only on a GPU."
_CONTROL_FLOW = (
    "A loop's body is planned for its first iteration, and the copies that slice and stack for it are left out."
)


def target_for(architecture: str | None, cuda_options: Mapping[str, Any]) -> Target:
    """For None, this machine's GPU if it has one. `sm_86:82` is that architecture with 82 multiprocessors."""
    options = CudaOptions.parse(cuda_options)
    if architecture is None and provider_class(CUDA).why_unavailable() is None:
        return Target.of(get_device(options.device_id).properties, options.use_tf32)
    text = str(_DEFAULT_ARCHITECTURE if architecture is None else architecture).lower()
    if parts := re.fullmatch(r"(?:sm_?)?([0-9]{1,2})\.?([0-9])(?::([1-9][0-9]{0,3}))?", text):
        number, multiprocessors = int(parts[1] + parts[2]), int(parts[3] or 0)
    elif text in CARDS:
        number, multiprocessors = CARDS[text]
    else:
        forms = f"such as sm_90, 9.0 or sm_86:82, or one of {', '.join(CARDS)}"
        raise InvalidArgument(f"the architecture must be {forms}; not {architecture!r}")
    if number < OLDEST_ARCHITECTURE:
        raise InvalidArgument(f"sm_{OLDEST_ARCHITECTURE} is the oldest supported architecture, and {text} is older")
    typical = Target.typical(number, options.use_tf32)
    return dataclasses.replace(typical, multiprocessors=multiprocessors or typical.multiprocessors)


class Forecast:
    def __init__(
        self,
        model: LoadedModel,
        fed: Collection[str],
        cuda_options: Mapping[str, Any],
        target: Target,
        options: SessionOptions | None = None,
        builds: bool = False,
    ) -> None:
        """`fed` names the inputs that are given, though they may have defaults."""
        options, self._architecture = options or SessionOptions(), target.architecture
        parsed = CudaOptions.parse(cuda_options, bool(options.use_deterministic_compute))
        self._providers: list[Provider] = [ForecastProvider(parsed, target, builds), CpuProvider({}, threads=0)]
        optimizes = options.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL
        disabled = disabled_optimizers(options)
        self._executor = compile_graph(model, self._providers, fed, optimizes=optimizes, disabled=disabled)
        nodes = (node for graph in all_graphs(model.graph) for node in graph)
        self._has_loops = any(subgraphs(node) and node.op_type != "If" for node in nodes)
        stages = self._executor.stages
        self.cuda_parts = [stage.compiled for stage in stages if isinstance(stage.compiled, ForecastPart)]
        # Parts are computed, all on the CPU, only for as long as a later one remains to be planned.
        last = max((at for at, stage in enumerate(stages) if isinstance(stage.compiled, ForecastPart)), default=-1)
        self._stages = stages[: last + 1]
        self.computes = last > 0 or not all(part.programs.outermost.is_one_segment for part in self.cuda_parts)

    def inputs_with_values(self) -> set[str | None]:
        """Those of which planning needs more than the shape."""
        on_host = {value for part in self.cuda_parts for each in part.segments for value in each.segment.host_values}
        return {value.name for value in self._executor.inputs if self.computes or value in on_host}

    def explain(self, feed: Mapping[str, Any], show: ShowProgress) -> dict[str, Any]:
        unknown = [_LIBRARIES]
        if self._has_loops:
            unknown.append(_CONTROL_FLOW)
        try:
            self.plan(feed, show)
        except CannotPlan as cause:
            unknown.append(f"The launches and memory are incomplete, since {cause}.")
        report = explain(self._executor, self._providers, {})
        return {"gpu": None, "architecture": self._architecture, "unknown": unknown, **report}

    @np.errstate(all="ignore")
    def plan(self, feed: Mapping[str, Any], show: ShowProgress = lambda *_: None) -> None:
        values, last = {value: feed.get(value.name or "") for value in self._executor.inputs}, len(self._stages) - 1
        for position, stage in enumerate(self._stages):
            show("Planning", position / (last + 1) if last else None)
            inputs, outputs = [values[value] for value in stage.part.inputs], stage.part.outputs
            context = RunContext(unwanted=frozenset(range(len(outputs)) if position == last else ()))
            values.update(zip(outputs, stage.compiled.run(inputs, [False] * len(outputs), context), strict=True))
