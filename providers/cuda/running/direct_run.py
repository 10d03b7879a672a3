"""The commonest run of all, with the least Python: arrays in, one segment, arrays out, and the host waits.

Since it waits, it needs no event and no pinned block of its own. It reuses the run state's, and its views of that.
"""

import functools
from collections.abc import Collection, Sequence
from typing import Any, cast

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_gpu.device import driver
from onnx_gpu.device.arena import Block
from onnx_gpu.device.stream import Work
from onnx_gpu.device.transfer import host_bytes
from onnx_gpu.errors import OnnxGpuError, OutOfMemory
from onnx_gpu.providers.cuda.running.executable import Executable
from onnx_gpu.providers.cuda.running.loaded_plan import LaunchFailed
from onnx_gpu.providers.cuda.running.resources import Resources
from onnx_gpu.providers.cuda.running.run_state import RunState
from onnx_gpu.providers.cuda.running.segment_runner import SegmentRunner, draw
from onnx_gpu.providers.cuda.running.staging import Destination, Staging
from onnx_gpu.providers.cuda.running.statistics import Statistics
from onnx_gpu.providers.cuda.values.memory import Buffer
from onnx_gpu.providers.cuda.values.scalars import PerRun


class DirectRun:
    def __init__(
        self, runner: SegmentRunner, wanted: Collection[ir.Value], resources: Resources, statistics: Statistics
    ) -> None:
        self.inputs = runner.inputs
        self.outputs = tuple(value for value in runner.outputs if value in wanted)
        self._runner, self._resources, self._statistics = runner, resources, statistics
        self._on_device = (False,) * len(self.inputs)
        self._destinations: tuple[Destination, ...] = tuple(
            "host" if value in wanted else "nowhere" for value in runner.outputs
        )

    def __call__(self, arrays: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        drawn: dict[PerRun, int] = {}
        outputs = None
        while outputs is None:
            outputs = self._attempt(arrays, drawn)
        return outputs

    def _attempt(self, arrays: Sequence[NDArray[Any]], drawn: dict[PerRun, int]) -> list[NDArray[Any]] | None:
        """None if the segment must run again from its start."""
        resources, runner = self._resources, self._runner
        with resources.device.current():
            resources.raise_earlier_faults()
            facts = runner.facts_of_arrays(arrays)
            executable = runner.plans.executable_for(facts)
            staging = executable.staging(self._on_device, self._destinations)
            state = resources.take_state()
            try:
                try:
                    state.begin(state.stream, executable.binding.bucket.slab_bytes, staging.nbytes)
                except OutOfMemory:
                    state.drop_memory()
                    executable = runner.plans.exact_executable_for(facts)
                    staging = executable.staging(self._on_device, self._destinations)
                    state.begin(state.stream, executable.binding.bucket.slab_bytes, staging.nbytes, is_exact=True)
                self._statistics.latest_activity = {None: executable.binding}
                staged = state.staged.get(staging) or state.staged_for(
                    staging,
                    staging.pinned_bytes,
                    functools.partial(_Staged, executable, staging, self._destinations, state),
                )
                return self._run(executable, staging, staged, arrays, drawn, state)
            except LaunchFailed as failure:
                runner.plans.recover(executable, failure)
                return None
            finally:
                resources.give_back(state)

    def _run(
        self,
        executable: Executable,
        staging: Staging,
        staged: "_Staged",
        arrays: Sequence[NDArray[Any]],
        drawn: dict[PerRun, int],
        state: RunState,
    ) -> list[NDArray[Any]]:
        binding, stream = executable.binding, state.stream
        staged.parameters[:] = staged.parameter_values
        draw(staged.parameters, binding.plan, drawn)
        for position, view in staged.inputs:
            view[...] = arrays[position]
        staged.error_record.fill(0)

        device, pinned, queue, start = state.staging.address, staged.pinned.address, stream.ptr, staging.download_start
        try:
            driver.copy_to_device(device, pinned, staging.upload_bytes, queue)
            self._runner.submitter.submit(executable, staged.external_addresses, state, stream)
            if staging.download_bytes:
                driver.copy_to_host(pinned + start, device + start, staging.download_bytes, queue)
            driver.wait_for_stream(queue)
        except BaseException:  # something may still be queued that uses this memory
            work = Work(stream)
            for block in (staged.pinned, *executable.loaded.weights.blocks):
                block.mark_used(work)
            state.cut_short(work)
            raise
        if staged.error_record[0]:
            # In no variable, or the error and this frame would keep each other, and the session's memory with them.
            raise cast(OnnxGpuError, binding.fault_of(staged.error_record.tolist()))
        return [view.copy() for view in staged.outputs]


class _Staged:
    """Views of a pinned block, for one executable."""

    def __init__(
        self,
        executable: Executable,
        staging: Staging,
        destinations: Sequence[Destination],
        state: RunState,
        block: Block,
    ) -> None:
        self.pinned = block
        binding, offsets = executable.binding, staging.offsets
        plan, pinned = binding.plan, host_bytes(block)
        self._external = {buffer: state.staging.address + offset for buffer, offset in offsets.items()}
        self.parameter_values = binding.parameters_with(self._external)
        self.parameters = np.ndarray(binding.parameters.shape, np.int64, pinned)
        self.error_record = np.ndarray(plan.error_fields, np.int64, pinned, staging.download_start)
        self.inputs = [
            (position, np.ndarray(binding.input_shapes[position], buffer.dtype, pinned, offsets[buffer]))
            for position, buffer in enumerate(plan.inputs)
            if buffer
        ]
        self.outputs = [
            np.ndarray(shape, output.dtype, pinned, offsets[output.buffer])
            if output.buffer
            else binding.host_output(output)
            for output, shape, destination in zip(plan.outputs, binding.output_shapes, destinations, strict=True)
            if destination == "host"
        ]

    def external_addresses(self) -> dict[Buffer, int]:
        return self._external
