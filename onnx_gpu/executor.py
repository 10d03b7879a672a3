"""Runs a graph's parts in order, and moves tensors between the host and the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_gpu.device.tensor import DeviceTensor
from onnx_gpu.graph.partitioner import partition, place_nodes
from onnx_gpu.graph.structure import constant_of
from onnx_gpu.graph.types import STRING
from onnx_gpu.provider import CompiledPart, Part, Provider, RunContext


@dataclass(frozen=True)
class Stage:
    provider: Provider
    part: Part
    compiled: CompiledPart
    read_on_host: frozenset[ir.Value]  # those of its outputs that a later stage on the host reads
    last_reads: tuple[ir.Value, ...]


class Executor:
    def __init__(self, graph: ir.Graph, providers: Sequence[Provider]) -> None:
        self.inputs = tuple(graph.inputs)
        self.outputs = tuple(graph.outputs)
        self.placements = place_nodes(graph, providers)
        self.stages = _compile_stages(partition(graph, self.placements), self.outputs)
        self._constant_outputs = {value: array for value in self.outputs if (array := constant_of(value)) is not None}

    def run(self, feeds: Sequence[Any], wanted: Sequence[int], device_id: int | None, context: RunContext) -> list[Any]:
        """Return the outputs at the `wanted` positions: on the GPU `device_id`, or if that is None, on the host."""
        values = dict(zip(self.inputs, feeds, strict=True)) | self._constant_outputs
        results = [self.outputs[position] for position in wanted]
        wanted_on_host = set(results) if device_id is None else set()
        for stage in self.stages:
            arguments = [values[value] for value in stage.part.inputs]
            if stage.provider.device_id is None:
                arguments = [_on_host(argument, context) for argument in arguments]
            on_device = [
                value not in stage.read_on_host and value not in wanted_on_host for value in stage.part.outputs
            ]
            values.update(zip(stage.part.outputs, stage.compiled.run(arguments, on_device, context), strict=True))
            for value in stage.last_reads:
                del values[value]
        delivery = _Delivery(feeds, device_id, context)
        return [delivery.deliver(values[value]) for value in results]


def _compile_stages(parts: Sequence[tuple[Provider, Part]], outputs: Sequence[ir.Value]) -> list[Stage]:
    stages = []
    read_later: set[ir.Value] = set(outputs)
    read_on_host: set[ir.Value] = set()
    for provider, part in reversed(parts):
        last_reads = tuple(value for value in part.inputs if value not in read_later)
        for_host = frozenset(read_on_host.intersection(part.outputs))
        stages.append(Stage(provider, part, provider.compile(part), for_host, last_reads))
        read_later.update(part.inputs)
        if provider.device_id is None:
            read_on_host.update(part.inputs)
    return stages[::-1]


def _on_host(value: Any, context: RunContext) -> Any:
    if isinstance(value, DeviceTensor):
        return value.numpy(stream=context.stream)
    return [_on_host(item, context) for item in value] if isinstance(value, list) else value


class _Delivery:
    """Hands results to the caller as fresh tensors, which share memory with no feed, constant or other result."""

    def __init__(self, feeds: Sequence[Any], device_id: int | None, context: RunContext) -> None:
        self._device_id = device_id
        self._context = context
        self._taken = {id(_memory(item)) for feed in feeds for item in (feed if isinstance(feed, list) else [feed])}

    def deliver(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.deliver(item) for item in value]
        if isinstance(value, DeviceTensor):
            if self._device_id is None:
                return value.numpy(stream=self._context.stream)
            return value if self._claim(value) else value.copy(stream=self._context.stream)
        if isinstance(value, np.ndarray):
            if self._device_id is not None and value.dtype != STRING:
                return DeviceTensor.from_numpy(value, self._device_id, stream=self._context.stream)
            return value if _is_whole_and_writable(value) and self._claim(value) else value.copy()
        return dict(value) if isinstance(value, dict) else value

    def _claim(self, tensor: Any) -> bool:
        is_free = id(_memory(tensor)) not in self._taken
        self._taken.add(id(_memory(tensor)))
        return is_free


def _memory(tensor: Any) -> object:
    if isinstance(tensor, DeviceTensor):
        return tensor._block
    while isinstance(tensor, np.ndarray) and isinstance(tensor.base, np.ndarray):
        tensor = tensor.base
    return tensor


def _is_whole_and_writable(array: np.ndarray[Any, Any]) -> bool:
    memory = _memory(array)
    is_whole = isinstance(memory, np.ndarray) and memory.flags.owndata and memory.nbytes == array.nbytes
    return is_whole and array.flags.writeable and array.flags.c_contiguous
