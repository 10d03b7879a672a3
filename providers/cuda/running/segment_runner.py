"""Runs one segment: finds the prepared call for a run's tensors, claims its memory, and tries again if need be."""

from collections.abc import Mapping, Sequence
from typing import Any

from onnx_gpu.device.device import ChargedTo
from onnx_gpu.device.tensor import DeviceTensor
from onnx_gpu.errors import OutOfMemory
from onnx_gpu.execution.targets import check_target_shape, lying_on, overlapping
from onnx_gpu.providers.cuda.planning.segments import Segment
from onnx_gpu.providers.cuda.planning.signature import InputFacts
from onnx_gpu.providers.cuda.running.loaded_plan import LaunchFailed
from onnx_gpu.providers.cuda.running.plan_cache import PlanCache
from onnx_gpu.providers.cuda.running.prepared_call import Executable, Placement, PreparedCall
from onnx_gpu.providers.cuda.running.resources import Resources
from onnx_gpu.providers.cuda.running.run import Run
from onnx_gpu.providers.cuda.running.staging import Destination
from onnx_gpu.providers.cuda.running.statistics import Statistics
from onnx_gpu.providers.cuda.running.submitter import Submitter
from onnx_gpu.providers.cuda.running.weights import WeightStore
from onnx_gpu.providers.cuda.target import VECTOR_BYTES
from onnx_gpu.providers.cuda.values.scalars import PerRun


class SegmentRunner:
    def __init__(self, segment: Segment, resources: Resources, weights: WeightStore, statistics: Statistics) -> None:
        self.segment = segment
        self.inputs, self.outputs = segment.inputs, segment.outputs
        self._plans = PlanCache(segment, resources, weights, statistics)
        self._submitter = Submitter(resources, statistics)
        self._host_inputs = [position for position, value in enumerate(self.inputs) if value in segment.host_values]

    def run(
        self,
        inputs: Sequence[Any],
        destinations: tuple[Destination, ...],
        run: Run,
        targets: Mapping[int, DeviceTensor] | None = None,
    ) -> list[Any]:
        """Each result is fresh, or a target. Waits only if one is for the host. The device must be current.

        `targets` are tensors of the caller's, by the position of the output that is to be written there.
        """
        shapes: list[tuple[int, ...]] = []
        on_device, unaligned = [], []
        for tensor in inputs:
            if isinstance(tensor, DeviceTensor):
                on_device.append(len(shapes))
                if tensor._ptr % VECTOR_BYTES:
                    unaligned.append(len(shapes))
            shapes.append(tensor.shape)
        contents = self._contents(inputs, run) if self._host_inputs else ()
        overwritten = _overwritten(inputs, on_device, targets) if targets else ()
        facts: InputFacts = tuple(shapes), contents, tuple(unaligned), overwritten
        placement = tuple(on_device), destinations

        drawn: dict[PerRun, int] = {}
        while True:
            try:
                executable = self._plans.executable_for(facts)
                memory = self._claim_memory(executable, placement, inputs, targets, run)
            except OutOfMemory:
                memory = None  # tried again only once the error has gone, since its frames hold what was claimed
            if memory is None:
                run.state.drop_memory()
                executable = self._plans.exact_executable_for(facts)
                memory = self._claim_memory(executable, placement, inputs, targets, run, is_exact=True)
            updated = []
            for at, _ in overwritten:
                updated.append(inputs[at]._block)
            # An attempt that fails may have written to targets, so the next one too reads the copies of what they
            # overlap. A cache that is updated in place gets the same update again.
            call, inputs, outputs = memory
            run.activity[id(self)] = call.binding
            try:
                call.run(inputs, outputs, updated, drawn, run)
                return outputs
            except LaunchFailed as failure:
                self._plans.recover(executable, failure)
            del memory, call, outputs, executable

    def _contents(self, inputs: Sequence[Any], run: Run) -> tuple[tuple[int, bytes], ...]:
        return tuple([(at, run.on_host(inputs[at]).tobytes()) for at in self._host_inputs])

    def _claim_memory(
        self,
        executable: Executable,
        placement: Placement,
        inputs: Sequence[Any],
        targets: Mapping[int, DeviceTensor] | None,
        run: Run,
        is_exact: bool = False,
    ) -> tuple[PreparedCall, Sequence[Any], list[Any]]:
        """The call, the inputs for it, and its outputs with only the device tensors in place. Nothing is written."""
        binding = executable.binding
        if (call := executable.calls.get(placement)) is None:
            call = executable.calls[placement] = PreparedCall(binding, executable.loaded, placement, self._submitter)
        outputs: list[Any] = [None] * len(self.outputs)
        if targets:
            for at, target in targets.items():
                check_target_shape(self.outputs[at].name, target, binding.output_shapes[at])
            inputs = _claim_targets(call, targets, placement[0], inputs, outputs, run)
        if call.written:
            call.allocate_outputs(outputs, run.resources)
        run.state.begin(run.stream, binding.bucket.slab_bytes, call.staging.nbytes, is_exact)
        return call, inputs, outputs


def _overwritten(
    inputs: Sequence[Any], on_device: Sequence[int], targets: Mapping[int, DeviceTensor]
) -> tuple[tuple[int, int], ...]:
    """Each input that is an aligned target, and the output that it is for."""
    found, written_at = [], {(each._ptr, each._shape, each._dtype): at for at, each in targets.items()}
    for at in on_device:
        tensor = inputs[at]
        position = written_at.get((tensor._ptr, tensor._shape, tensor._dtype))
        if position is not None and tensor._ptr % VECTOR_BYTES == 0:
            found.append((at, position))
    return tuple(found)


def _claim_targets(
    call: PreparedCall,
    targets: Mapping[int, DeviceTensor],
    on_device: Sequence[int],
    inputs: Sequence[Any],
    outputs: list[Any],
    run: Run,
) -> Sequence[Any]:
    """Puts the targets that kernels may write among `outputs`. For any other, the executor copies the result.

    Gives the inputs, with a copy of each that a target overlaps and the plan reads. It reads no cache that it updates.
    """
    plan = call.binding.plan
    claimed = {at: each for at, each in targets.items() if at in plan.stored_outputs and each.ptr % VECTOR_BYTES == 0}
    if overlapping({at: inputs[at] for at in on_device}, claimed.values()):
        if plan.can_fail and (others := {at: each for at, each in claimed.items() if at not in plan.spared_outputs}):
            for at in lying_on(others, inputs):
                del claimed[at]
        inputs = list(inputs)
        for at in overlapping({at: inputs[at] for at in call.read}, claimed.values()):
            with ChargedTo(run.resources.budget):
                inputs[at] = inputs[at].copy(stream=run.stream)
    for at, target in claimed.items():
        target._block.order_after_uses(run.stream)
        outputs[at] = target
    return inputs
