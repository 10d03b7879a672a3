"""A plan: the kernels and library calls of one segment, valid for every shape that meets its guards."""

import functools
from collections.abc import Callable, Hashable, Sequence

import onnx_ir as ir

from onnx_gpu.providers.cuda.codegen.kernel_text import Kernel, OverflowSite, Parameter
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.libraries.calls import LibraryCall
from onnx_gpu.providers.cuda.planning.lowering import Lowering
from onnx_gpu.providers.cuda.planning.memory_plan import Lifetime, planner_for
from onnx_gpu.providers.cuda.planning.segments import Segment
from onnx_gpu.providers.cuda.planning.signature import Signature, SizeHistory
from onnx_gpu.providers.cuda.planning.steps import Step, StepWriter
from onnx_gpu.providers.cuda.sizes.division import forget_divisions
from onnx_gpu.providers.cuda.values.element_types import INT64
from onnx_gpu.providers.cuda.values.memory import Buffer
from onnx_gpu.providers.cuda.values.scalars import PerRun

INDEX_ERROR_FIELDS = 3  # see `checked_index` in generated.cuh; the flags of overflow.cuh follow


class Plan:
    """Making one needs no device."""

    def __init__(self, segment: Segment, signature: Signature, history: SizeHistory, builder: Builder) -> None:
        self.structure: Hashable = signature.structure
        self.segment, self.guards = segment, builder.guards
        inputs = signature.input_tensors(history.symbolic_sizes(signature, self.guards))
        input_buffers = [tensor.view.buffer if tensor.view else None for tensor in inputs]
        overwritten = {segment.outputs[output]: input_buffers[given] for given, output in signature.overwritten}
        lowering = Lowering(segment, inputs, overwritten, builder)
        self.outputs = lowering.run()
        self.error_record = Buffer("external", INT64, INDEX_ERROR_FIELDS)
        writer = StepWriter(builder, self.outputs, self.error_record, segment.overflow_monitor)
        # The outputs that lie on an input, and that a failed run leaves as that input was.
        self.spared_outputs = {
            output
            for given, output in signature.overwritten
            if writer.spare(self.outputs[output], input_buffers[given])
        }
        self.steps, self.can_fail = writer.steps, writer.can_fail
        self.refusals = list(builder.refusals)
        forget_divisions()

        lifetimes = _lifetimes(self.steps)
        self.inputs = [
            buffer if buffer in lifetimes and buffer.kind == "external" else None for buffer in input_buffers
        ]
        self.weights = [buffer for buffer in lifetimes if buffer.kind == "weight"]
        self.activations = [buffer for buffer in lifetimes if buffer.kind == "activation"]
        self.activation_sizes = list(dict.fromkeys(buffer.nbytes for buffer in self.activations))
        kinds = {nbytes: kind for kind, nbytes in enumerate(self.activation_sizes)}
        self.slab_planner = planner_for(
            [lifetimes[buffer] for buffer in self.activations], [kinds[buffer.nbytes] for buffer in self.activations]
        )
        self.stored_outputs = {position: each.buffer for position, each in enumerate(self.outputs) if each.buffer}
        grids = dict.fromkeys((kernel.blocks, kernel.threads) for kernel in self.kernels)
        self.grids = {grid: number for number, grid in enumerate(grids)}

        # Kernels that read the same parameters, as those of like layers do, share one stretch of the block.
        self.parameters: list[Parameter] = []
        self.first_parameter: dict[tuple[Parameter, ...], int] = {}
        for kernel in self.kernels:
            if kernel.parameters not in self.first_parameter:
                self.first_parameter[kernel.parameters] = len(self.parameters)
                self.parameters += kernel.parameters
        self.checked_nodes = list(dict.fromkeys(each for each in self.parameters if isinstance(each, ir.Node)))
        self.overflow_sites = [each for each in self.parameters if isinstance(each, OverflowSite)]
        self.error_record.size = self.error_fields = INDEX_ERROR_FIELDS + len(self.overflow_sites)
        self.input_shapes = {node: lowering.input_shapes[node] for node in self.checked_nodes}
        self.draw_slots: dict[PerRun, list[int]] = {}
        for slot, parameter in enumerate(self.parameters):
            if isinstance(parameter, PerRun):
                self.draw_slots.setdefault(parameter, []).append(slot)

    @functools.cached_property
    def guards_hold(self) -> Callable[[Sequence[int]], bool]:
        return self.guards.compiled()

    @property
    def kernels(self) -> list[Kernel]:
        return [step for step in self.steps if isinstance(step, Kernel)]

    @property
    def library_calls(self) -> list[LibraryCall]:
        return [step for step in self.steps if not isinstance(step, Kernel)]

    def serves(self, signature: Signature) -> bool:
        return signature.structure == self.structure and self.guards_hold(signature.sizes)


def _lifetimes(steps: Sequence[Step]) -> dict[Buffer, Lifetime]:
    lifetimes: dict[Buffer, Lifetime] = {}
    for time, step in enumerate(steps):
        for buffer in (*step.reads, *step.writes):
            lifetimes[buffer] = Lifetime(lifetimes[buffer].first if buffer in lifetimes else time, time)
    return lifetimes
