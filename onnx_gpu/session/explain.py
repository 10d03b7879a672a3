"""Describes a session as plain data. `docs/explain.md` lists the keys."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from onnx_gpu.execution.provider import Provider
from onnx_gpu.session.executor import Executor


def explain(executor: Executor, providers: Sequence[Provider], unavailable: Mapping[str, str]) -> dict[str, Any]:
    details = [stage.compiled.explain() for stage in executor.stages]
    crossings = [each.pop("crossings", {}) for each in details]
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
                **detail,
            }
            for stage, detail in zip(executor.stages, details, strict=True)
        ],
        "transfers": list(_transfers(executor, crossings)),
    }


def _transfers(executor: Executor, crossings: Sequence[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
    """Those of a run whose inputs and outputs are on the host. A part's `crossings` has the sizes that it knows."""
    on_host = dict.fromkeys(executor.inputs, "it is an input of the model")
    for position, (stage, known) in enumerate(zip(executor.stages, crossings, strict=True)):
        part = stage.part
        if stage.provider.device_id is None:
            on_host |= dict.fromkeys(part.outputs, "a part on the CPU computes it")
            continue
        sizes = dict(zip(part.inputs, known.get("inputs", ()), strict=False))
        sizes |= zip(part.outputs, known.get("outputs", ()), strict=False)
        leaving = {value: "a part on the CPU reads it" for value in part.outputs if value in stage.read_on_host}
        leaving |= {value: "it is an output of the model" for value in part.outputs if value in executor.outputs}
        left = {value.name for value in leaving}
        moves = [
            *((value.name, "device", sizes.get(value), on_host[value]) for value in part.inputs if value in on_host),
            *(
                (name, "host", nbytes, "the host needs it to find a shape or to steer")
                for name, nbytes in known.get("read_back", {}).items()
                if name not in left
            ),
            *((value.name, "host", sizes.get(value), reason) for value, reason in leaving.items()),
        ]
        for name, to, nbytes, reason in moves:
            yield {"name": name, "part": position, "to": to, "bytes": nbytes, "reason": reason}
        on_host |= dict.fromkeys(leaving, "an earlier part gave it to the host")
