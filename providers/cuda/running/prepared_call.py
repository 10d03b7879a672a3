"""A prepared call: a segment bound to its inputs' facts, and to where each input lies and each output goes.

Running it is one copy to the device, one graph launch, and one copy back if there is anything to fetch.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from onnx_gpu.device import driver
from onnx_gpu.device.arena import Block, align
from onnx_gpu.device.stream import Work
from onnx_gpu.device.tensor import DeviceTensor
from onnx_gpu.errors import OnnxGpuError
from onnx_gpu.providers.cuda.planning.binding import Binding
from onnx_gpu.providers.cuda.running.loaded_plan import LoadedPlan
from onnx_gpu.providers.cuda.running.resources import Resources
from onnx_gpu.providers.cuda.running.run import Run
from onnx_gpu.providers.cuda.running.run_state import Pinned
from onnx_gpu.providers.cuda.running.staging import Destination, Staging
from onnx_gpu.providers.cuda.running.submitter import Submitter
from onnx_gpu.providers.cuda.values.memory import Buffer
from onnx_gpu.providers.cuda.values.scalars import PerRun

# This many outputs of one size, from a run that was given as many device tensors, are the layers of a cache. They live
# and die together, so they share an allocation.
_MIN_IN_ONE_ALLOCATION = 8
_SIZES_PER_DOUBLING = 8

# The positions of the inputs that are on the device, and the destination of each output.
Placement: TypeAlias = tuple[tuple[int, ...], tuple[Destination, ...]]


@dataclass(slots=True)
class Executable:
    """A loaded plan bound to one run's sizes."""

    binding: Binding
    loaded: LoadedPlan
    calls: dict[Placement, "PreparedCall"]


@dataclass(slots=True)
class _Views:
    """Of one pinned block, for a staging block at `address`. The arrays come with their positions."""

    address: int
    parameters: memoryview
    parameter_values: bytes  # but for the draws and the addresses of device tensors
    inputs: list[tuple[int, NDArray[Any]]]
    outputs: list[tuple[int, NDArray[Any]]]
    error_record: memoryview


class PreparedCall:
    def __init__(self, binding: Binding, loaded: LoadedPlan, placement: Placement, submitter: Submitter) -> None:
        self.binding, self._loaded, self._submitter = binding, loaded, submitter
        plan, (on_device, destinations) = binding.plan, placement
        self.staging = Staging(binding, on_device, destinations)
        self._device_inputs, self._destinations = len(on_device), destinations
        # The positions of the device tensors that it touches, and their buffers.
        self.read, self.written, self._buffers = [], [], []
        for at in on_device:
            if buffer := plan.inputs[at]:
                self.read.append(at)
                self._buffers.append(buffer)
        for at, buffer in plan.stored_outputs.items():
            if destinations[at] == "device":
                self.written.append(at)
                self._buffers.append(buffer)

    @functools.cached_property
    def _address_slots(self) -> list[tuple[int, int]]:
        """Each slot of the parameter block that takes a device tensor's address, and which of `_buffers` that is."""
        binder = self._loaded.binder
        numbers = dict.fromkeys(self.staging.offsets) | {buffer: at for at, buffer in enumerate(self._buffers)}
        slots = zip(binder.address_slots.tolist(), binder.addresses_in(numbers), strict=True)
        return [(slot, number) for slot, number in slots if number is not None]

    def allocate_outputs(self, outputs: list[Any], resources: Resources) -> None:
        """Gives a fresh tensor to each output for the device that has none."""
        binding = self.binding
        by_size: dict[int, list[int]] = {}
        for at in self.written:
            if outputs[at] is None:
                by_size.setdefault(binding.output_bytes[at], []).append(at)
        for nbytes, alike in by_size.items():
            if not _MIN_IN_ONE_ALLOCATION <= len(alike) <= self._device_inputs:
                blocks = [*map(resources.allocate, [nbytes] * len(alike))]
            else:
                blocks = resources.allocate(_rounded_up(len(alike) * align(nbytes))).split(len(alike), nbytes)
            for at, block in zip(alike, blocks, strict=True):
                dtype = binding.plan.outputs[at].dtype
                outputs[at] = DeviceTensor._over(block, binding.output_shapes[at], dtype, resources.device.id)

    def run(
        self, inputs: Sequence[Any], outputs: list[Any], updated: list[Block], drawn: dict[PerRun, int], run: Run
    ) -> None:
        """Writes the device tensors among `outputs`, and puts in the arrays. It waits only for those.

        `updated` has the inputs that are outputs too. Raises LaunchFailed with some of the launches queued.
        """
        staging, state = self.staging, run.state
        pinned = state.take_pinned(staging.pinned_bytes)
        views: _Views | None = pinned.views.get(staging)
        if views is None or views.address != state.staging.address:
            views = pinned.remember(staging, self._views_of(pinned, state.staging.address))
        views.parameters[:] = views.parameter_values
        views.error_record[:] = staging.no_error
        for at, view in views.inputs:
            view[...] = inputs[at]
        if self.binding.draw_slots:
            self._draw(pinned, drawn)
        if self._buffers or updated or run.last_work or run.stream is not state.stream or not staging.has_host_outputs:
            work = self._enqueue(inputs, outputs, updated, pinned, views, run)
            if staging.has_host_outputs:
                work.wait()
        else:  # it waits, and touches only its state's memory, so nothing is left for an event to guard
            try:
                self._submit(pinned, (), run)
                driver.wait_for_stream(run.stream.ptr)
            except BaseException:  # something may still be queued
                run.record_work(self._loaded.weights.blocks, (), (), pinned)
                raise
            state.spare_pinned(pinned)
            if views.error_record[0]:
                # In no variable, or the error and this frame would keep each other, and the session's memory too.
                raise cast(OnnxGpuError, _read_fault(self.binding, views.error_record, pinned))
        for at, view in views.outputs:
            outputs[at] = view.copy()

    def _draw(self, pinned: Pinned, drawn: dict[PerRun, int]) -> None:
        """Fills in the random keys. All attempts at one run share them, so that a seeded sequence skips none."""
        for source, slots in self.binding.draw_slots.items():
            if source not in drawn:
                drawn[source] = source.draw()
            for slot in slots:
                pinned.words[slot] = drawn[source]

    def _enqueue(
        self, inputs: Sequence[Any], outputs: list[Any], updated: list[Block], pinned: Pinned, views: _Views, run: Run
    ) -> Work:
        plan, read, written, spared, addresses = self.binding.plan, updated.copy(), [], [], []
        for at in self.read:
            read.append(inputs[at]._block)
            addresses.append(inputs[at]._ptr)
        for at in self.written:
            written.append(outputs[at]._block)
            addresses.append(outputs[at]._ptr)
            if at in plan.spared_outputs:
                spared.append(outputs[at]._block)
        for slot, number in self._address_slots:
            pinned.words[slot] = addresses[number]
        suspects, read_fault = run.order_after_writers(read), None
        if updated:  # as late as can be, so that the host's work on this run still overlaps the one before
            for suspect in suspects:  # an update in place cannot see that the work behind its inputs has failed
                suspect.wait()
        try:
            self._submit(pinned, addresses, run)
            if plan.can_fail:
                read_fault = functools.partial(_read_fault, self.binding, views.error_record, pinned)
        finally:  # even after a failure, something may be queued that uses this memory
            read += self._loaded.weights.blocks
            work = run.record_work(read, written, suspects, pinned, read_fault, spared)
        return work

    def _submit(self, pinned: Pinned, addresses: Sequence[int], run: Run) -> None:
        staging, host, device, stream = self.staging, pinned.block.address, run.state.staging.address, run.stream.ptr
        driver.copy_to_device(device, host, staging.upload_bytes, stream)
        self._submitter.submit(self.binding, self._loaded, functools.partial(self._addresses, device, addresses), run)
        if staging.download_bytes:
            start = staging.download_start
            driver.copy_to_host(host + start, device + start, staging.download_bytes, stream)

    def _addresses(self, staging_block: int, of_tensors: Sequence[int]) -> dict[Buffer, int]:
        staged = {buffer: staging_block + offset for buffer, offset in self.staging.offsets.items()}
        return staged | dict(zip(self._buffers, of_tensors, strict=True)) if of_tensors else staged

    def _views_of(self, pinned: Pinned, staging_block: int) -> _Views:
        binding, plan, staging, offsets = self.binding, self.binding.plan, self.staging, self.staging.offsets
        inputs = [
            (at, np.ndarray(binding.input_shapes[at], buffer.dtype, pinned.bytes, offsets[buffer]))
            for at, buffer in enumerate(plan.inputs)
            if buffer in offsets
        ]
        outputs = [
            (at, np.ndarray(binding.output_shapes[at], output.dtype, pinned.bytes, offsets[output.buffer]))
            if output.buffer
            else (at, binding.host_output(output))
            for at, (output, destination) in enumerate(zip(plan.outputs, self._destinations, strict=True))
            if destination == "host" or not output.buffer
        ]
        values = binding.parameters_with(self._addresses(staging_block, [0] * len(self._buffers))).tobytes()
        error_record = pinned.bytes[staging.download_start : staging.upload_bytes].cast("q")
        return _Views(staging_block, pinned.bytes[: len(values)], values, inputs, outputs, error_record)


def _read_fault(binding: Binding, error_record: memoryview, kept_alive: Pinned) -> OnnxGpuError | None:
    return binding.fault_of(error_record.tolist()) if error_record[0] else None


def _rounded_up(nbytes: int) -> int:
    """So that the memory which one step frees still fits the next step's longer cache."""
    return align(nbytes, max((1 << nbytes.bit_length()) // (2 * _SIZES_PER_DOUBLING), 1))
