"""A plan: the kernels and library calls of one segment, valid for every shape that meets its guards."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeAlias

import onnx_ir as ir

from onnx_gpu.providers.cuda.codegen.kernel_text import Kernel, KernelText, OverflowSite, Parameter
from onnx_gpu.providers.cuda.codegen.map_kernel import write_map_kernel
from onnx_gpu.providers.cuda.codegen.overflow_checks import Probe, write_probe_kernel, write_probes, write_saturation
from onnx_gpu.providers.cuda.codegen.row_kernel import write_row_kernel
from onnx_gpu.providers.cuda.codegen.written_kernel import write_entry_point
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.fusion.kernels import FusedKernel, Store, WrittenKernel
from onnx_gpu.providers.cuda.fusion.loops import row_reductions
from onnx_gpu.providers.cuda.planning.library_steps import LibraryCall
from onnx_gpu.providers.cuda.planning.lowering import Lowering, Output
from onnx_gpu.providers.cuda.planning.memory_plan import Lifetime, planner_for
from onnx_gpu.providers.cuda.planning.overflow import Source, place_probes, saturations
from onnx_gpu.providers.cuda.planning.segments import Segment
from onnx_gpu.providers.cuda.planning.signature import Signature, SizeHistory
from onnx_gpu.providers.cuda.sizes.division import forget_divisions
from onnx_gpu.providers.cuda.sizes.polynomial import Variable
from onnx_gpu.providers.cuda.values.element_types import INT64
from onnx_gpu.providers.cuda.values.memory import Buffer
from onnx_gpu.providers.cuda.values.scalars import TRUE, PerRun, load
from onnx_gpu.providers.cuda.values.tensor import INT32_ELEMENTS

Step: TypeAlias = Kernel | LibraryCall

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
        self._huge_sizes = [size for size in builder.fused_sizes if self.guards.wrap(size) > INT32_ELEMENTS]
        self.steps = list(self._with_overflow_checks(self._write_live_steps(builder)))
        self.can_fail = any(self.error_record in step.writes for step in self.steps)
        # The outputs that lie on an input, and that a failed run leaves as that input was.
        self.spared_outputs = {
            output for given, output in signature.overwritten if self._spare(self.outputs[output], input_buffers[given])
        }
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

    def _write_live_steps(self, builder: Builder) -> list[tuple[Source, Step]]:
        """From the outputs backwards, so that a store which nothing loads is never written."""
        needed = {output.buffer for output in self.outputs}
        live: list[tuple[Source, Step]] = []
        for source in reversed(builder.steps):
            if isinstance(source, FusedKernel):
                source = dataclasses.replace(
                    source, stores=tuple(each for each in source.stores if each.buffer in needed)
                )
            if source.stores if isinstance(source, FusedKernel) else not needed.isdisjoint(source.writes):
                live.append((source, self._write(source)))
                needed.update(live[-1][1].reads)
        return live[::-1]

    def _write(self, source: Source, probes: Sequence[Probe] = ()) -> Step:
        if isinstance(source, LibraryCall):
            return source
        text = self._new_text(source.nodes)
        write_probes(probes, text)
        if isinstance(source, WrittenKernel):
            return write_entry_point(source, text)
        has_rows = row_reductions([store.value for store in source.stores])
        return write_row_kernel(source, text) if has_rows else write_map_kernel(source, text)

    def _with_overflow_checks(self, live: Sequence[tuple[Source, Step]]) -> Iterator[Step]:
        """Those that the kernels do not make as they load and round."""
        monitor = self.segment.overflow_monitor
        placed = place_probes([source for source, _ in live], self.guards) if monitor and not monitor.locates else {}
        for position, (source, step) in enumerate(live):
            if (probes := placed.get(position)) and isinstance(source, FusedKernel):
                step = self._write(source, probes)
            elif probes:
                yield write_probe_kernel(probes, self._new_text(probes[-1].nodes))
            yield step
            for each in saturations(source) if monitor and monitor.locates else ():
                yield write_saturation(each, self._new_text(each.nodes))

    def _spare(self, output: Output, given: Buffer | None) -> bool:
        """An input that is read is copied before the run, so a last kernel can put it back."""
        if not (self.can_fail and output.buffer) or output.buffer.size == 0:
            return True
        if given is None or given.size != output.buffer.size or not any(given in step.reads for step in self.steps):
            return output.is_patch
        at = Variable(given.size)
        store = Store(output.buffer, at.as_index(), load(given, at.as_index(), TRUE))
        writer = next(step for step in self.steps if output.buffer in step.writes)
        roll_back = FusedKernel((at,), (at,), None, (store,), writer.nodes, stores_when="failed")
        self.steps.append(write_map_kernel(roll_back, self._new_text()))
        return True

    def _new_text(self, watched: tuple[ir.Node, ...] | None = None) -> KernelText:
        monitor = self.segment.overflow_monitor
        site = OverflowSite(watched, monitor.locates) if monitor and watched is not None else None
        text = KernelText(self.guards, self.error_record, site)
        for size in self._huge_sizes:
            text.must_index(size)
        return text


def _lifetimes(steps: Sequence[Step]) -> dict[Buffer, Lifetime]:
    lifetimes: dict[Buffer, Lifetime] = {}
    for time, step in enumerate(steps):
        for buffer in (*step.reads, *step.writes):
            lifetimes[buffer] = Lifetime(lifetimes[buffer].first if buffer in lifetimes else time, time)
    return lifetimes
