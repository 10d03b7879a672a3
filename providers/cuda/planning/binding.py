"""A plan bound to one run's sizes: byte counts, slab offsets, grids, parameters and library plans."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_gpu.device.device import Device
from onnx_gpu.errors import OnnxGpuError
from onnx_gpu.operators.failures import index_out_of_range, node_failure
from onnx_gpu.providers.cuda.codegen.kernel_text import Kernel
from onnx_gpu.providers.cuda.libraries.problems import LibraryRefusal
from onnx_gpu.providers.cuda.planning.library_steps import BoundCall, LibraryCall
from onnx_gpu.providers.cuda.planning.lowering import Output
from onnx_gpu.providers.cuda.planning.plan import Plan
from onnx_gpu.providers.cuda.sizes.polynomial import Operand, Polynomial, plain
from onnx_gpu.providers.cuda.values.memory import Buffer
from onnx_gpu.providers.cuda.values.scalars import PerRun

# Enough blocks to fill the GPU this many times over even out their run times. More only cost scheduling.
_MAX_WAVES = 8


class Binding:
    """If `refusals` is not empty, the plan cannot run at these sizes, and must be lowered without those calls."""

    def __init__(self, plan: Plan, sizes: Sequence[int], device: Device) -> None:
        self.plan = plan
        self._sizes = sizes
        self._values: dict[Polynomial, int] = {}

        self.refusals: list[tuple[LibraryCall, LibraryRefusal]] = []
        self.calls: dict[LibraryCall, BoundCall] = {}
        self.blocks: dict[Kernel, int] = {}
        for step in plan.steps:
            if isinstance(step, Kernel):
                self.blocks[step] = min(max(self.evaluate(step.blocks), 1), block_limit(device, step.threads))
                continue
            try:
                self.calls[step] = step.bind(self.evaluate, device)
            except LibraryRefusal as refusal:
                self.refusals.append((step, refusal))

        self.slab = plan.slab_planner.lay_out([self.nbytes(buffer) for buffer in plan.activations])
        self.slab_offsets = dict(zip(plan.activations, self.slab.offsets, strict=True))
        self.workspace_bytes: int = max((call.plan.workspace_bytes for call in self.calls.values()), default=0)
        self.output_shapes = [tuple(map(self.evaluate, output.shape)) for output in plan.outputs]

        # What is the same in every run is filled in once. Addresses and draws are left for each run.
        node_numbers = {node: number for number, node in enumerate(plan.checked_nodes, 1)}
        self.parameters = np.zeros(len(plan.parameters), np.int64)
        self.address_slots: list[tuple[int, Buffer]] = []
        self.draw_slots: dict[PerRun, list[int]] = {}
        for slot, parameter in enumerate(plan.parameters):
            if isinstance(parameter, Buffer):
                self.address_slots.append((slot, parameter))
            elif isinstance(parameter, PerRun):
                self.draw_slots.setdefault(parameter, []).append(slot)
            elif isinstance(parameter, ir.Node):
                self.parameters[slot] = node_numbers[parameter]
            else:
                self.parameters[slot] = self.evaluate(parameter)

    def evaluate(self, size: Operand) -> int:
        size = plain(size)
        if isinstance(size, int):
            return size
        if size not in self._values:
            self._values[size] = size.evaluate(self._sizes)
        return self._values[size]

    def nbytes(self, buffer: Buffer) -> int:
        return self.evaluate(buffer.size) * buffer.dtype.itemsize

    def frozen_by_capture(self) -> Hashable:
        """What the launches depend on, apart from the parameter block."""
        calls = tuple((call.plan, *call.operands.items()) for call in self.calls.values())
        return self.plan, tuple(self.blocks.values()), tuple(self.slab.offsets), self.slab.nbytes, calls

    def host_output(self, output: Output) -> NDArray[Any]:
        assert output.values is not None
        if output.values.dtype != object:
            return output.values
        return np.array(list(map(self.evaluate, output.values.flat)), output.dtype).reshape(output.values.shape)

    def fault_of(self, error_record: Sequence[int]) -> OnnxGpuError | None:
        number, index, size = error_record
        if number == 0:
            return None
        node = self.plan.checked_nodes[number - 1]
        shapes = [None if shape is None else list(map(self.evaluate, shape)) for shape in self.plan.input_shapes[node]]
        return node_failure(node, shapes, index_out_of_range(index, max(size, ~size), from_end=size >= 0))

    def explain(self) -> dict[str, Any]:
        places = {buffer: f"activation {number}" for number, buffer in enumerate(self.plan.activations)}

        def region(buffer: Buffer) -> dict[str, Any]:
            found = {"kind": buffer.kind, "bytes": self.nbytes(buffer)}
            return found | {"name": places[buffer], "offset": self.slab_offsets[buffer]} if buffer in places else found

        launches = [
            {
                "name": step.source.name if isinstance(step, Kernel) else step.name,
                "nodes": [node.name for node in step.nodes],
                "reads": list(map(region, step.reads)),
                "writes": list(map(region, step.writes)),
            }
            for step in self.plan.steps
        ]
        return {
            "launches": launches,
            "slab_bytes": self.slab.nbytes,
            "peak_live_bytes": self.slab.peak_live_bytes,
            "workspace_bytes": self.workspace_bytes,
            "guards": len(self.plan.guards),
        }


def block_limit(device: Device, threads: int) -> int:
    properties = device.properties
    return _MAX_WAVES * properties.multiprocessors * max(properties.threads_per_multiprocessor // threads, 1)
