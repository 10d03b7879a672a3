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
from onnx_gpu.errors import EPFail, OnnxGpuError, OutOfMemory
from onnx_gpu.providers.cuda import launch
from onnx_gpu.providers.cuda.codegen.printer import WIDEST_ACCESS
from onnx_gpu.providers.cuda.planning.binding import Binding
from onnx_gpu.providers.cuda.planning.plan import ERROR_RECORD_FIELDS
from onnx_gpu.providers.cuda.planning.segments import Segment
from onnx_gpu.providers.cuda.planning.signature import InputFacts
from onnx_gpu.providers.cuda.running.executable import Executable, GraphKey
from onnx_gpu.providers.cuda.running.plan_cache import PlanCache, Statistics
from onnx_gpu.providers.cuda.running.resources import Resources
from onnx_gpu.providers.cuda.running.run import Run
from onnx_gpu.providers.cuda.running.run_state import RunState
from onnx_gpu.providers.cuda.running.staging import StagingLayout
from onnx_gpu.providers.cuda.running.weights import WeightStore
from onnx_gpu.providers.cuda.values.memory import Buffer


class SegmentRunner:
    def __init__(self, segment: Segment, resources: Resources, weights: WeightStore, statistics: Statistics) -> None:
        self.segment = segment
        self.inputs, self.outputs = segment.inputs, segment.outputs
        self._resources, self._statistics = resources, statistics
        self._plans = PlanCache(segment, resources, weights, statistics)
        self._is_host_input = [value in segment.host_values for value in segment.inputs]
        self._captures = resources.options.enable_cuda_graph

    def run(self, inputs: Sequence[Any], on_device: tuple[bool, ...], run: Run) -> list[Any]:
        """Waits only if an output is for the host. The device must be current."""
        state, stream = run.state, run.stream
        executable = self._plans.executable_for(
            tuple(_facts(tensor, is_host, stream) for tensor, is_host in zip(inputs, self._is_host_input, strict=True))
        )
        binding = run.activity[self] = executable.binding
        layout = executable.staging(tuple(isinstance(tensor, DeviceTensor) for tensor in inputs), on_device)
        state.begin(stream, executable.slab_bytes, layout.nbytes)

        read = {b: each for b, each in zip(binding.plan.inputs, inputs, strict=True) if b and b not in layout.offsets}
        written = self._allocate_outputs(binding, layout)
        external = {buffer: state.staging.address + offset for buffer, offset in layout.offsets.items()}
        external |= {buffer: tensor.ptr for buffer, tensor in (read | written).items()}
        pinned = self._resources.device.allocate_pinned(layout.nbytes)
        _fill(host_bytes(pinned), binding, layout, inputs, external)

        sources = [tensor._block for tensor in read.values()]
        run.order_after_writers(sources)
        read_fault = None
        try:
            driver.copy_to_device(state.staging.address, pinned.address, layout.upload_bytes, stream.ptr)
            self._submit(executable, external, state, stream)
            if layout.download_bytes:
                start = layout.download_start
                driver.copy_to_host(
                    pinned.address + start, state.staging.address + start, layout.download_bytes, stream.ptr
                )
            if binding.plan.checks_indices:
                read_fault = functools.partial(_read_fault, binding, pinned, layout)
        finally:  # even after a failure, something may be queued that uses this memory
            work = run.record_work(
                [*sources, pinned, *executable.weights.blocks],
                [tensor._block for tensor in written.values()],
                pinned_bytes=layout.nbytes,
                read_fault=read_fault,
            )
        if layout.has_host_outputs:
            work.wait()
        return _outputs(binding, layout, host_bytes(pinned), written)

    def _allocate_outputs(self, binding: Binding, layout: StagingLayout) -> dict[Buffer, DeviceTensor]:
        resources = self._resources
        return {
            buffer: DeviceTensor._over(
                resources.allocate(binding.nbytes(buffer)), shape, buffer.dtype, resources.device.id
            )
            for output, shape in zip(binding.plan.outputs, binding.output_shapes, strict=True)
            if (buffer := output.buffer) and buffer not in layout.offsets
        }

    def _submit(self, executable: Executable, external: Mapping[Buffer, int], state: RunState, stream: Stream) -> None:
        """The first run at a shape launches directly, which also warms up the libraries. The second captures."""
        launches = functools.partial(executable.launches, state, external)
        key = executable.graph_key
        graph = state.graph_of(key)
        if graph is None and key.has_run and self._captures and executable.binding.plan.steps:
            graph = self._capture(key, launches(), state)
        if graph is None:
            launch.issue_all(launches(), stream)
            key.has_run = True
        else:
            graph.replay(stream, launches)

    def _capture(self, key: GraphKey, launches: Sequence[launch.Launch], state: RunState) -> launch.Graph | None:
        try:
            graph = state.capture(key, launches)
        except (EPFail, OutOfMemory) as error:
            self._captures = False
            message = f"a CUDA graph could not be captured, so its kernels are launched one by one: {error.reason}"
            self._statistics.fallbacks.append(message)
            self._resources.warn_once("capture", message)
            return None
        self._statistics.captures += 1
        return graph


def _facts(tensor: DeviceTensor | NDArray[Any], is_host_value: bool, stream: Stream) -> InputFacts:
    if is_host_value:
        array = tensor.numpy(stream=stream) if isinstance(tensor, DeviceTensor) else tensor
        return InputFacts(array.shape, True, array.tobytes())
    return InputFacts(tensor.shape, not isinstance(tensor, DeviceTensor) or tensor.ptr % WIDEST_ACCESS == 0, None)


def _fill(
    pinned: NDArray[np.uint8],
    binding: Binding,
    layout: StagingLayout,
    inputs: Sequence[Any],
    external: Mapping[Buffer, int],
) -> None:
    parameters = pinned[: binding.parameters.nbytes].view(np.int64)
    parameters[:] = binding.parameters
    for slot, buffer in binding.address_slots:
        parameters[slot] = external[buffer]
    for source, slots in binding.draw_slots.items():
        parameters[slots] = source.draw()
    for input_buffer, array in zip(binding.plan.inputs, inputs, strict=True):
        if input_buffer is not None and input_buffer in layout.offsets:
            np.ndarray(array.shape, array.dtype, pinned, layout.offsets[input_buffer])[...] = array
    pinned[layout.download_start : layout.upload_bytes] = 0


def _outputs(
    binding: Binding, layout: StagingLayout, pinned: NDArray[np.uint8], written: Mapping[Buffer, DeviceTensor]
) -> list[Any]:
    results: list[Any] = []
    for output, shape in zip(binding.plan.outputs, binding.output_shapes, strict=True):
        if output.buffer is None:
            results.append(binding.host_output(output))
        elif output.buffer in written:
            results.append(written[output.buffer])
        else:
            results.append(np.ndarray(shape, output.dtype, pinned, layout.offsets[output.buffer]).copy())
    return results


def _read_fault(binding: Binding, pinned: Block, layout: StagingLayout) -> OnnxGpuError | None:
    record = np.ndarray(ERROR_RECORD_FIELDS, np.int64, host_bytes(pinned), layout.download_start)
    return binding.fault_of(record.tolist())
