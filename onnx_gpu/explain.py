"""Describes a session as plain data. `docs/explain.md` lists the keys."""

from collections.abc import Mapping, Sequence
from typing import Any

from onnx_gpu.executor import Executor
from onnx_gpu.provider import Provider


def explain(executor: Executor, providers: Sequence[Provider], unavailable: Mapping[str, str]) -> dict[str, Any]:
    return {
        "providers": [provider.name for provider in providers],
        "unavailable_providers": dict(unavailable),
        "nodes": [
            {
                "name": node.name,
                "op_type": node.op_type,
                "domain": node.domain,
                "provider": stage.provider.name,
                "part": position,
                "reasons": dict(executor.placements[node].refusals),
            }
            for position, stage in enumerate(executor.stages)
            for node in stage.part.nodes
        ],
        "parts": [
            {
                "provider": stage.provider.name,
                "inputs": [value.name for value in stage.part.inputs],
                "outputs": [value.name for value in stage.part.outputs],
                **stage.compiled.explain(),
            }
            for stage in executor.stages
        ],
    }
