"""Runs one segment: a copy to the device, a graph launch, and a copy back."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_gpu.device import driver
from onnx_gpu.device.arena import Block
from onnx_gpu.device.stream import Stream
from onnx_gpu.device.tensor import DeviceTensor
from onnx_gpu.device.transfer import host_bytes
from onnx_gpu.errors import OnnxGpuError, OutOfMemory
from onnx_gpu.execution.targets import check_target_shape, lying_on, overlapping
from onnx_gpu.providers.cuda.planning.binding import Binding
from onnx_gpu.providers.cuda.planning.plan import Plan
from onnx_gpu.providers.cuda.planning.segments import Segment
from onnx_gpu.providers.cuda.planning.signature import InputFacts
from onnx_gpu.providers.cuda.running.device_outputs import allocate_outputs
from onnx_gpu.providers.cuda.running.executable import Executable, Submitter
from onnx_gpu.providers.cuda.running.loaded_plan import LaunchFailed
from onnx_gpu.providers.cuda.running.plan_cache import PlanCache
from onnx_gpu.providers.cuda.running.resources import Resources
from onnx_gpu.providers.cuda.running.run import Run
from onnx_gpu.providers.cuda.running.staging import Destination, Staging
from onnx_gpu.providers.cuda.running.statistics import Statistics
from onnx_gpu.providers.cuda.running.weights import WeightStore
from onnx_gpu.providers.cuda.target import VECTOR_BYTES
from onnx_gpu.providers.cuda.values.memory import Buffer
from onnx_gpu.providers.cuda.values.scalars import PerRun


class SegmentRunner:
    def __init__(self, segment: Segment, resources: Resources, weights: WeightStore, statistics: Statistics) -> None:
        self.segment = segment
        self.inputs, self.outputs = segment.inputs, segment.outputs
        self.plans = PlanCache(segment, resources, weights, statistics)
        self.submitter = Submitter(resources, statistics)
        self._resources = resources
        self._host_inputs = [position for position, value in enumerate(self.inputs) if value in segment.host_values]

    def facts_of_arrays(self, arrays: Sequence[NDArray[Any]]) -> InputFacts:
        contents = tuple([(at, arrays[at].tobytes()) for at in self._host_inputs]) if self._host_inputs else ()
        return tuple([array.shape for array in arrays]), contents, (), ()

    def run(
        self,
        inputs: Sequence[Any],
        destinations: tuple[Destination, ...],
        run: Run,
        targets: Mapping[int, DeviceTensor] | None = None,
    ) -> list[Any]:
        """Waits only if an output is for the host. The device must be current.

        `targets` are tensors of the caller's, by the position of the output that is to be written there.
        """
        on_device = tuple([isinstance(tensor, DeviceTensor) for tensor in inputs])
        # Kernels take their outputs to be aligned. For any other target, the executor copies the result.
        aligned = {at: each for at, each in targets.items() if each.ptr % VECTOR_BYTES == 0} if targets else {}
        facts = self._facts(inputs, on_device, aligned, run.stream)
        inputs, drawn, outputs = list(inputs), dict[PerRun, int](), None
        while outputs is None:
            outputs = self._attempt(facts, inputs, on_device, destinations, targets, aligned, drawn, run)
        return outputs

    def _attempt(
        self,
        facts: InputFacts,
        inputs: list[Any],
        on_device: tuple[bool, ...],
        destinations: tuple[Destination, ...],
        targets: Mapping[int, DeviceTensor] | None,
        aligned: Mapping[int, DeviceTensor],
        drawn: dict[PerRun, int],
        run: Run,
    ) -> list[Any] | None:
        """None if the segment must run again from its start, with `inputs` and `drawn` as this leaves them.

        What was queued may have written to targets. So an input that one overlaps is left replaced by its copy. A cache
        that is updated in place gets the same update again.
        """
        state, stream = run.state, run.stream
        try:
            executable = self.plans.executable_for(facts)
            memory = self._claim_memory(executable, inputs, on_device, destinations, targets, aligned, run)
        except OutOfMemory:
            memory = None  # tried again only once the error has gone, since its frames hold what was claimed
        if memory is None:
            state.drop_memory()
            executable = self.plans.exact_executable_for(facts)
            memory = self._claim_memory(executable, inputs, on_device, destinations, targets, aligned, run, True)
        staging, read, written = memory
        binding = run.activity[id(self)] = executable.binding
        plan = binding.plan

        external = {buffer: state.staging.address + offset for buffer, offset in staging.offsets.items()}
        external |= {buffer: tensor.ptr for buffer, tensor in read.items()}
        external |= {plan.stored_outputs[position]: tensor.ptr for position, tensor in written.items()}
        pinned = self._resources.device.allocate_pinned(staging.pinned_bytes)
        pinned_bytes = host_bytes(pinned)
        _fill(pinned_bytes, binding, staging, inputs, external, drawn)

        sources = [inputs[position]._block for position, _ in facts[3]]
        sources += [tensor._block for tensor in read.values()]
        run.order_after_writers(sources)
        if aligned:
            inputs[:] = [
                read.get(buffer, each) if buffer else each for buffer, each in zip(plan.inputs, inputs, strict=True)
            ]
        if facts[3]:  # as late as can be, so that the host's work on this run still overlaps the one before
            run.raise_inherited_faults(sources)
        read_fault = None
        try:
            driver.copy_to_device(state.staging.address, pinned.address, staging.upload_bytes, stream.ptr)
            self.submitter.submit(executable, lambda: external, state, stream, run.profiler)
            if staging.download_bytes:
                start = staging.download_start
                driver.copy_to_host(
                    pinned.address + start, state.staging.address + start, staging.download_bytes, stream.ptr
                )
            if plan.can_fail:
                read_fault = functools.partial(_read_fault, binding, pinned, staging)
        except LaunchFailed as failure:
            self.plans.recover(executable, failure)
            return None
        finally:  # even after a failure, something may be queued that uses this memory
            work = run.record_work(
                [*sources, pinned, *executable.loaded.weights.blocks],
                [tensor._block for tensor in written.values()],
                pinned_bytes=staging.pinned_bytes,
                read_fault=read_fault,
                spared=[written[position]._block for position in plan.spared_outputs if position in written],
            )
        if staging.has_host_outputs:
            work.wait()
        return [
            written[position] if position in written else _host_output(binding, position, staging, pinned_bytes)
            for position in range(len(plan.outputs))
        ]

    def _claim_memory(
        self,
        executable: Executable,
        inputs: Sequence[Any],
        on_device: tuple[bool, ...],
        destinations: tuple[Destination, ...],
        targets: Mapping[int, DeviceTensor] | None,
        aligned: Mapping[int, DeviceTensor],
        run: Run,
        is_exact: bool = False,
    ) -> tuple[Staging, dict[Buffer, DeviceTensor], dict[int, DeviceTensor]]:
        """The staging, and the device tensors that are to be read and written. Nothing is written yet."""
        binding = executable.binding
        plan, staging = binding.plan, executable.staging(on_device, destinations)
        read = {
            buffer: each for buffer, each, is_on in zip(plan.inputs, inputs, on_device, strict=True) if buffer and is_on
        }
        for position, target in (targets or {}).items():
            check_target_shape(self.outputs[position].name, target, binding.output_shapes[position])
        written = self._claim_targets(plan, aligned, inputs, read, run) if aligned else {}
        fresh = [at for at in plan.stored_outputs if destinations[at] == "device" and at not in written]
        written |= allocate_outputs(binding, fresh, sum(on_device), self._resources)
        run.state.begin(run.stream, binding.bucket.slab_bytes, staging.nbytes, is_exact)
        return staging, read, written

    def _facts(
        self, inputs: Sequence[Any], on_device: Sequence[bool], targets: Mapping[int, DeviceTensor], stream: Stream
    ) -> InputFacts:
        contents = tuple(
            (at, (inputs[at].numpy(stream=stream) if on_device[at] else inputs[at]).tobytes())
            for at in self._host_inputs
        )
        addresses = [(at, tensor.ptr) for at, tensor in enumerate(inputs) if on_device[at]]
        unaligned = tuple([at for at, address in addresses if address % VECTOR_BYTES])
        written_at = {(tensor.ptr, tensor.shape, tensor.dtype): position for position, tensor in targets.items()}
        overwritten = tuple(
            (at, written_at[memory])
            for at, address in (addresses if targets else ())
            if (memory := (address, inputs[at].shape, inputs[at].dtype)) in written_at
        )
        return tuple([tensor.shape for tensor in inputs]), contents, unaligned, overwritten

    def _claim_targets(
        self,
        plan: Plan,
        targets: Mapping[int, DeviceTensor],
        inputs: Sequence[Any],
        read: dict[Buffer, DeviceTensor],
        run: Run,
    ) -> dict[int, DeviceTensor]:
        """Replaces each tensor in `read` that a target overlaps by a copy. A cache updated in place is not read."""
        claimed = {position: target for position, target in targets.items() if position in plan.stored_outputs}
        if plan.can_fail and (others := {at: each for at, each in claimed.items() if at not in plan.spared_outputs}):
            for position in lying_on(others, inputs):
                del claimed[position]
        for buffer in overlapping(read, claimed.values()):
            read[buffer] = read[buffer].copy(stream=run.stream)
        for target in claimed.values():
            target._block.order_after_uses(run.stream)
        return claimed


def draw(parameters: NDArray[np.int64], plan: Plan, drawn: dict[PerRun, int]) -> None:
    """Fills in the random keys. All attempts at one run share them, so that a seeded sequence skips none."""
    for source, slots in plan.draw_slots.items():
        if source not in drawn:
            drawn[source] = source.draw()
        parameters[slots] = drawn[source]


def _fill(
    pinned: NDArray[np.uint8],
    binding: Binding,
    staging: Staging,
    inputs: Sequence[Any],
    external: Mapping[Buffer, int],
    drawn: dict[PerRun, int],
) -> None:
    parameters = np.ndarray(binding.parameters.shape, np.int64, pinned)
    parameters[:] = binding.parameters_with(external)
    draw(parameters, binding.plan, drawn)
    for input_buffer, array in zip(binding.plan.inputs, inputs, strict=True):
        if input_buffer is not None and input_buffer in staging.offsets:
            np.ndarray(array.shape, array.dtype, pinned, staging.offsets[input_buffer])[...] = array
    pinned[staging.download_start : staging.upload_bytes] = 0


def _host_output(binding: Binding, position: int, staging: Staging, pinned: NDArray[np.uint8]) -> NDArray[Any]:
    output = binding.plan.outputs[position]
    if output.buffer is None:
        return binding.host_output(output)
    return np.ndarray(binding.output_shapes[position], output.dtype, pinned, staging.offsets[output.buffer]).copy()


def _read_fault(binding: Binding, pinned: Block, staging: Staging) -> OnnxGpuError | None:
    record = np.ndarray(binding.plan.error_fields, np.int64, host_bytes(pinned), staging.download_start)
    return binding.fault_of(record.tolist())
