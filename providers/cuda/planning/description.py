"""Plans at one run's sizes, as plain data. `docs/explain.md` lists the keys."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from onnx_gpu.execution.provider import Part
from onnx_gpu.providers.cuda.fusion.kernels import Refusal
from onnx_gpu.providers.cuda.planning.memory_plan import SlabOffsets
from onnx_gpu.providers.cuda.planning.plan import Plan
from onnx_gpu.providers.cuda.sizes.polynomial import Operand
from onnx_gpu.providers.cuda.values.memory import Buffer


def describe_plan(plan: Plan, evaluate: Callable[[Operand], int], slab: SlabOffsets) -> dict[str, Any]:
    numbers = {buffer: number for number, buffer in enumerate(plan.activations)}

    def nbytes(buffer: Buffer | None) -> int:
        return evaluate(buffer.nbytes) if buffer else 0

    def region(buffer: Buffer) -> dict[str, Any]:
        found = {"kind": buffer.kind, "bytes": nbytes(buffer)}
        if buffer not in numbers:
            return found
        return found | {"name": f"activation {numbers[buffer]}", "offset": slab.offsets[numbers[buffer]]}

    launches = [
        {
            "name": step.name,
            "step": position,
            **_named(step.nodes),
            "reads": [region(buffer) for buffer in step.reads if buffer is not plan.error_record],
            "writes": [region(buffer) for buffer in step.writes if buffer is not plan.error_record],
        }
        for position, step in enumerate(plan.steps)
    ]
    buffers = (*plan.inputs, *(output.buffer for output in plan.outputs))
    sizes = dict(zip((*plan.segment.inputs, *plan.segment.outputs), map(nbytes, buffers), strict=True))
    return {
        "launches": launches,
        "refused_fusions": [
            {"kind": each.kind, **_named(each.nodes), "reason": each.reason} for each in _standing_refusals(plan)
        ],
        "value_bytes": sizes,
        "read_back": [value for value in plan.segment.outputs if value in plan.segment.read_back and sizes[value]],
        "slab_bytes": slab.nbytes,
        "peak_live_bytes": plan.slab_planner.peak_live_bytes(list(map(evaluate, plan.activation_sizes))),
        "guards": len(plan.guards),
    }


def refusals_and_crossings(segments: Sequence[dict[str, Any]], part: Part) -> dict[str, Any]:
    """From what `describe_plan` said of each of a part's segments. The session makes transfers of the second."""
    sizes: dict[ir.Value, int] = {}
    for segment in segments:
        for value, nbytes in segment["value_bytes"].items():
            sizes[value] = max(nbytes, sizes.get(value, 0))
    return {
        "refused_fusions": [each for segment in segments for each in segment["refused_fusions"]],
        "crossings": {
            "inputs": [sizes.get(value) for value in part.inputs],
            "outputs": [sizes.get(value) for value in part.outputs],
            "read_back": {value.name: sizes[value] for segment in segments for value in segment["read_back"]},
        },
    }


def _named(nodes: Sequence[ir.Node]) -> dict[str, list[Any]]:
    return {"nodes": [node.name for node in nodes], "op_types": [node.op_type for node in nodes]}


def _standing_refusals(plan: Plan) -> list[Refusal]:
    """Nodes that one fusion refused may share a launch after all: a mask is no epilogue, but is part of attention."""
    launched = [set(step.nodes) for step in plan.steps]
    return [
        each
        for each in plan.refusals
        if len(each.nodes) == 1 or not any(nodes.issuperset(each.nodes) for nodes in launched)
    ]
