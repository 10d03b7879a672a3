"""A CUDA part that is cut and lowered as a real one is, while the CPU computes the values between its segments."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_gpu.device.arena import align
from onnx_gpu.execution.provider import Part, RunContext
from onnx_gpu.ir.structure import present_outputs, subgraphs
from onnx_gpu.operators.registry import Operation
from onnx_gpu.providers.cuda.choices import Choices
from onnx_gpu.providers.cuda.forecast.on_cpu import Values, compile_nodes, drive, look_up
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.planning.description import describe_plan, refusals_and_crossings
from onnx_gpu.providers.cuda.planning.operations import BoundNodes
from onnx_gpu.providers.cuda.planning.overflow import OverflowMonitor
from onnx_gpu.providers.cuda.planning.plan import Plan
from onnx_gpu.providers.cuda.planning.segments import Cutter, HostFormula, Piece, Segment
from onnx_gpu.providers.cuda.planning.signature import Signature, SizeHistory
from onnx_gpu.providers.cuda.sizes.dim import Guards
from onnx_gpu.providers.cuda.sizes.polynomial import Operand, example_of, plain
from onnx_gpu.providers.cuda.target import Target


class ForecastPart:
    """A segment is planned when it is first reached, so a loop's body has the shapes of its first iteration."""

    def __init__(self, part: Part, target: Target, monitor: OverflowMonitor | None = None) -> None:
        self._part, self._target = part, target
        bound = BoundNodes(part.nodes)
        self._cutter = Cutter(bound, part.inputs, monitor)
        self._pieces: dict[ir.Graph | None, list[Piece]] = {}
        self._cut(None, part.outputs)
        # The second half of an operator that `split_at_count` cut in two, by the count that it reads.
        self._trims = {each.inputs[0]: each for each in bound.all if not each.node.outputs}
        self._plans: dict[int, Plan] = {}  # by the identity of the segment
        self._described: list[dict[str, Any]] = []
        self._computations: dict[int, Callable[[Values], None]] = {}

    def run(self, inputs: Sequence[Any], on_device: Sequence[bool], context: RunContext) -> list[Any]:
        """Plan the part, and compute its outputs."""
        return self._walk(None, dict(zip(self._part.inputs, inputs, strict=True)))

    def plan(self, inputs: Sequence[Any]) -> None:
        """Plan the part, and compute no more than that needs. For a single segment, that is nothing."""
        values = dict(zip(self._part.inputs, inputs, strict=True))
        for piece in self._pieces[None]:
            if piece is self._pieces[None][-1] and isinstance(piece, Segment):
                self._plan(piece, values)
            else:
                self._take(piece, values)

    def explain(self) -> dict[str, Any]:
        """The keys of a real part. What only a library or a run can tell is None."""
        plans, described = self._plans.values(), self._described
        weights = {each.recipe if each.is_shared else each: each for plan in plans for each in plan.weights}
        return {
            "segments": sum(isinstance(piece, Segment) for pieces in self._pieces.values() for piece in pieces),
            "launches": [launch for segment in described for launch in segment["launches"]],
            "memory": {
                "slab_bytes": max((segment["slab_bytes"] for segment in described), default=0),
                "peak_live_bytes": max((segment["peak_live_bytes"] for segment in described), default=0),
                "workspace_bytes": None,
                "weight_bytes": sum(align(example_of(each.nbytes)) for each in weights.values()),
            },
            "guards": sum(segment["guards"] for segment in described),
            "lowerings": len(plans),
            "bindings": None,
            "kernels": len({kernel.source for plan in plans for kernel in plan.kernels}),
            "captures": None,
            "fallbacks": None,
            **refusals_and_crossings(described, self._part),
        }

    def _cut(self, graph: ir.Graph | None, results: Sequence[ir.Value]) -> None:
        self._pieces[graph] = self._cutter.cut(graph, results)
        for piece in self._pieces[graph]:
            for body in subgraphs(piece.node) if isinstance(piece, Operation) else ():
                self._cut(body, body.outputs)

    def _walk(self, graph: ir.Graph | None, values: Values) -> list[Any]:
        for piece in self._pieces[graph]:
            self._take(piece, values)
        return [look_up(value, values) for value in (self._part.outputs if graph is None else graph.outputs)]

    def _take(self, piece: Piece, values: Values) -> None:
        if isinstance(piece, Segment):
            plan = self._plan(piece, values)
            self._compute(piece, piece.operations, piece.outputs, values)
            self._untrim(plan, values)
        elif isinstance(piece, HostFormula):
            self._compute(piece, piece.segment.operations, piece.segment.outputs, values)
        elif subgraphs(piece.node):
            drive(piece.node, values, self._walk)
        else:
            self._compute(piece, [piece], present_outputs(piece.node), values)

    def _plan(self, segment: Segment, values: Values) -> Plan:
        if id(segment) not in self._plans:
            arrays = [np.asarray(values[value]) for value in segment.inputs]
            known = [at for at, value in enumerate(segment.inputs) if value in segment.host_values]
            contents = tuple((at, arrays[at].tobytes()) for at in known)
            signature = Signature(segment.inputs, (tuple(array.shape for array in arrays), contents, (), ()))
            builder = Builder(Guards(), self._target, Choices())
            plan = self._plans[id(segment)] = Plan(segment, signature, SizeHistory(), builder)
            evaluate = functools.partial(_evaluate, signature.sizes)
            slab = plan.slab_planner.lay_out(list(map(evaluate, plan.activation_sizes)))
            self._described.append(describe_plan(plan, evaluate, slab))
        return self._plans[id(segment)]

    def _compute(
        self, piece: Piece, operations: Sequence[Operation], wanted: Sequence[ir.Value], values: Values
    ) -> None:
        if id(piece) not in self._computations:
            trimmed = [each for value in wanted if value in self._trims for each in self._trims[value].outputs]
            nodes = [operation.node for operation in operations if operation.node.outputs]
            self._computations[id(piece)] = compile_nodes(nodes, [*wanted, *trimmed])
        self._computations[id(piece)](values)

    def _untrim(self, plan: Plan, values: Values) -> None:
        """Where the CPU gives a trimmed result, the next segment takes a count, and a tensor of the largest size."""
        outputs = dict(zip(plan.segment.outputs, plan.outputs, strict=True))
        for count, trim in self._trims.items():
            if count is not None and count in outputs:
                assert isinstance(trim.function, functools.partial)
                axis = trim.function.keywords["axes"][0]
                values[count] = np.array([values[trim.outputs[0]].shape[axis]], np.int64)
                for padded in filter(None, trim.inputs[1:]):
                    shape = list(map(example_of, outputs[padded].shape))
                    values[padded] = np.broadcast_to(np.zeros((), outputs[padded].dtype), shape)


def _evaluate(sizes: Sequence[int], size: Operand) -> int:
    size = plain(size)
    return size if isinstance(size, int) else size.evaluate(sizes)
