"""A bound plan with its kernels and weights on the device: it only lacks a run's addresses."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from onnx_gpu.device import driver
from onnx_gpu.providers.cuda.codegen.kernel_text import Kernel
from onnx_gpu.providers.cuda.kernel_cache import KernelSource
from onnx_gpu.providers.cuda.launch import Launch, Region
from onnx_gpu.providers.cuda.planning.binding import Binding
from onnx_gpu.providers.cuda.planning.library_steps import LibraryCall
from onnx_gpu.providers.cuda.planning.plan import Step
from onnx_gpu.providers.cuda.running.run_state import RunState
from onnx_gpu.providers.cuda.running.staging import StagingLayout
from onnx_gpu.providers.cuda.running.weights import LoadedWeights
from onnx_gpu.providers.cuda.values.memory import Buffer

_PARAMETER_BYTES = 8


class GraphKey:
    """Stands for all that a capture freezes. Executables that differ only in their parameter block may share one."""

    def __init__(self) -> None:
        self.has_run = False


class Executable:
    def __init__(
        self, binding: Binding, graph_key: GraphKey, kernels: Mapping[KernelSource, Any], weights: LoadedWeights
    ) -> None:
        self.binding = binding
        self.graph_key = graph_key
        self.weights = weights
        self._kernels = kernels
        self._layouts: dict[tuple[tuple[bool, ...], tuple[bool, ...]], StagingLayout] = {}

    @property
    def slab_bytes(self) -> int:
        """The libraries' workspace lies after the activations."""
        return self.binding.slab.nbytes + self.binding.workspace_bytes

    def staging(self, inputs_on_device: tuple[bool, ...], outputs_on_device: tuple[bool, ...]) -> StagingLayout:
        if (inputs_on_device, outputs_on_device) not in self._layouts:
            layout = StagingLayout(self.binding, inputs_on_device, outputs_on_device)
            self._layouts[inputs_on_device, outputs_on_device] = layout
        return self._layouts[inputs_on_device, outputs_on_device]

    def launches(self, state: RunState, external: Mapping[Buffer, int]) -> list[Launch]:
        in_slab = {buffer: state.slab.address + offset for buffer, offset in self.binding.slab_offsets.items()}
        addresses = {**in_slab, **self.weights.addresses, **external}
        return [
            self._kernel(step, addresses, state) if isinstance(step, Kernel) else self._call(step, addresses, state)
            for step in self.binding.plan.steps
        ]

    def _kernel(self, kernel: Kernel, addresses: Mapping[Buffer, int], state: RunState) -> Launch:
        arguments = [addresses[buffer] for buffer in kernel.buffers]
        regions = self._regions(kernel, addresses)
        if kernel.parameters:
            start = state.staging.address + _PARAMETER_BYTES * self.binding.plan.first_parameter[kernel.parameters]
            arguments.append(start)
            regions.append(Region(start, _PARAMETER_BYTES * len(kernel.parameters), read=True, written=False))
        geometry = self.binding.blocks[kernel], kernel.threads
        pointers = tuple(map(np.uint64, arguments))
        loaded, shared_bytes = self._kernels[kernel.source], kernel.source.shared_bytes
        issue = functools.partial(driver.launch_kernel, loaded, *geometry, pointers, shared_bytes=shared_bytes)
        return Launch(kernel.source.name, tuple(regions), issue)

    def _call(self, call: LibraryCall, addresses: Mapping[Buffer, int], state: RunState) -> Launch:
        plan, operands = self.binding.calls[call]
        pointers = {name: addresses[buffer] + offset for name, (buffer, offset) in operands.items()}
        regions = self._regions(call, addresses)
        if plan.workspace_bytes:
            pointers["workspace"] = state.slab.address + self.binding.slab.nbytes
            regions.append(Region(pointers["workspace"], plan.workspace_bytes, read=True, written=True))
        return Launch(call.name, tuple(regions), plan.prepare(state.handles, **pointers))

    def _regions(self, step: Step, addresses: Mapping[Buffer, int]) -> list[Region]:
        reads, writes = step.reads, step.writes
        return [
            Region(addresses[buffer], self.binding.nbytes(buffer), buffer in reads, buffer in writes)
            for buffer in dict.fromkeys((*reads, *writes))
        ]
