"""What `session.explain()` would say on a GPU of some architecture, worked out without one."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from onnx_gpu.execution.provider import Provider, RunContext
from onnx_gpu.ir.structure import all_graphs, subgraphs
from onnx_gpu.model.loader import LoadedModel
from onnx_gpu.providers.cpu.provider import CpuProvider
from onnx_gpu.providers.cuda.forecast import CannotCompute, ForecastPart, ForecastProvider
from onnx_gpu.session.compiled_model import compile_graph
from onnx_gpu.session.explain import explain
from onnx_gpu.tools.terminal import ShowProgress

_LIBRARIES = "The libraries' workspace, and whether cuBLASLt or cuDNN would refuse a call, are known only on a GPU."
_CONTROL_FLOW = (
    "A loop's body is planned for its first iteration, and the copies that slice and stack for it are left out."
)


class Forecast:
    def __init__(
        self, model: LoadedModel, feed: Mapping[str, Any], options: Mapping[str, str], architecture: int
    ) -> None:
        cuda, cpu = ForecastProvider(options, architecture), CpuProvider({}, threads=0)
        self._feed, self._architecture = feed, architecture
        self._providers: list[Provider] = [cuda, cpu]
        self._executor = compile_graph(model, self._providers, feed.keys())
        nodes = (node for graph in all_graphs(model.graph) for node in graph)
        self._has_loops = any(subgraphs(node) and node.op_type != "If" for node in nodes)

    def explain(self, show: ShowProgress) -> dict[str, Any]:
        unknown = [_LIBRARIES]
        if self._has_loops:
            unknown.append(_CONTROL_FLOW)
        try:
            with np.errstate(all="ignore"):
                self._plan_parts(show)
        except CannotCompute as cause:
            unknown.append(f"The launches and memory are incomplete, since {cause}.")
        report = explain(self._executor, self._providers, {})
        return {"gpu": None, "architecture": self._architecture, "unknown": unknown, **report}

    def _plan_parts(self, show: ShowProgress) -> None:
        """Parts are computed, all on the CPU, only for as long as a later one remains to be planned."""
        stages = self._executor.stages
        last = max((at for at, stage in enumerate(stages) if isinstance(stage.compiled, ForecastPart)), default=-1)
        values = {value: self._feed.get(value.name or "") for value in self._executor.inputs}
        for position, stage in enumerate(stages[: last + 1]):
            show("Planning", position / (last + 1) if last else None)
            inputs, outputs = [values[value] for value in stage.part.inputs], stage.part.outputs
            context = RunContext(unwanted=frozenset(range(len(outputs)) if position == last else ()))
            values.update(zip(outputs, stage.compiled.run(inputs, [False] * len(outputs), context), strict=True))
