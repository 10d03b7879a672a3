"""Runs a graph's parts in order, and moves tensors between the host and the device."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from onnx_gpu._util import picker
from onnx_gpu.device.arena import Budget
from onnx_gpu.device.stream import Stream
from onnx_gpu.device.tensor import DeviceTensor
from onnx_gpu.execution.profiling import Profiler
from onnx_gpu.execution.provider import CompiledPart, Part, Provider, RunContext, RunsDirectly
from onnx_gpu.execution.targets import clear_of, fill_targets, lying_on
from onnx_gpu.graph.partitioner import partition, place_nodes
from onnx_gpu.ir.structure import constant_of
from onnx_gpu.ir.types import STRING
from onnx_gpu.session.options import RunOptions, raise_if_terminated

ShortRun: TypeAlias = Callable[[Sequence[Any], RunOptions | None], list[Any]]


@dataclass(frozen=True)
class Stage:
    provider: Provider
    part: Part
    compiled: CompiledPart
    read_on_host: frozenset[ir.Value]  # those of its outputs that a later stage on the host reads
    last_reads: tuple[ir.Value, ...]


class Executor:
    def __init__(self, graph: ir.Graph, output_names: Sequence[str], providers: Sequence[Provider]) -> None:
        self._output_names = output_names
        self.inputs = tuple(graph.inputs)
        self.outputs = tuple(graph.outputs)
        self.placements = place_nodes(graph, providers)
        self.stages = _compile_stages(partition(graph, self.placements), self.outputs)
        self._constant_outputs = {value: array for value in self.outputs if (array := constant_of(value)) is not None}

    @property
    def budget(self) -> Budget | None:
        """That of the parts on a GPU, which all share one."""
        return next(filter(None, (getattr(stage.compiled, "budget", None) for stage in self.stages)), None)

    def direct_run(self, wanted: Sequence[int]) -> ShortRun | None:
        """A function from an array for each input to the `wanted` outputs, if one part can do it all by itself."""
        results = [self.outputs[position] for position in wanted]
        if len(self.stages) != 1 or len(set(results)) < len(results):
            return None
        (stage,) = self.stages
        if not set(results) <= set(stage.part.outputs):
            return None
        if stage.provider.device_id is None:
            return self._run_on_host(stage, results)
        run = stage.compiled.direct_run(dict.fromkeys(results)) if isinstance(stage.compiled, RunsDirectly) else None
        if run is None:
            return None
        arguments = picker(_positions(run.inputs, self.inputs))
        in_order = picker(_positions(results, run.outputs))
        return lambda arrays, run_options: list(in_order(run(arguments(arrays))))

    def _run_on_host(self, stage: Stage, results: Sequence[ir.Value]) -> ShortRun:
        arguments = picker(_positions(stage.part.inputs, self.inputs))
        in_order = picker(_positions(results, stage.part.outputs))
        on_device, plain = [False] * len(stage.part.outputs), RunContext()

        def run(arrays: Sequence[Any], run_options: RunOptions | None) -> list[Any]:
            context = plain if run_options is None else RunContext(None, None, _stop_check(run_options))
            made, delivery = stage.compiled.run(arguments(arrays), on_device, context), _Delivery(arrays, None)
            return [delivery.deliver(value, None) for value in in_order(made)]

        return run

    def run(
        self,
        feeds: Sequence[Any],
        wanted: Sequence[int],
        device_id: int | None,
        stream: Stream | None,
        out: Mapping[str, DeviceTensor],
        run_options: RunOptions | None = None,
        profiler: Profiler | None = None,
        waits: bool = False,
    ) -> list[Any]:
        """The outputs at the `wanted` positions: in `out`, on the GPU `device_id`, or if that is None, on the host.

        `waits` says that the caller will wait for the stream. The parts then do, and can mend what they find.
        """
        check_stop = None if run_options is None else _stop_check(run_options)
        if check_stop:
            check_stop()
        values = dict(zip(self.inputs, feeds, strict=True)) | self._constant_outputs
        results = [self.outputs[position] for position in wanted]
        targets = {self.outputs[at]: out[self._output_names[at]] for at in wanted if self._output_names[at] in out}
        wanted_on_host = set(results).difference(targets) if device_id is None else set()
        for stage in self.stages:
            arguments = [values[value] for value in stage.part.inputs]
            if stage.provider.device_id is None:
                arguments = [_on_host(argument, stream) for argument in arguments]
            on_device = [
                value not in stage.read_on_host and value not in wanted_on_host for value in stage.part.outputs
            ]
            # A target may be an input too, so it is offered only to a stage after which no input is read.
            is_final = bool(targets) and stage is self.stages[-1] and set(results) <= set(stage.part.outputs)
            offered = targets if is_final else None
            if offered and len(self.stages) > 1:
                passed = set(stage.part.inputs)
                offered = clear_of(
                    offered, [feed for key, feed in zip(self.inputs, feeds, strict=True) if key not in passed]
                )
            context = RunContext(stream, offered, check_stop, profiler, waits or bool(wanted_on_host))
            values.update(zip(stage.part.outputs, stage.compiled.run(arguments, on_device, context), strict=True))
            for value in stage.last_reads:
                del values[value]
        delivery = _Delivery(feeds, stream)
        if not out:
            return [delivery.deliver(values[value], device_id) for value in results]
        named = [(self._output_names[at], values[self.outputs[at]]) for at in wanted]
        return delivery.deliver_with_targets(named, out, device_id)


def _stop_check(run_options: RunOptions) -> Callable[[], None]:
    return functools.partial(raise_if_terminated, run_options)


def _positions(values: Sequence[ir.Value], among: Sequence[ir.Value]) -> list[int]:
    position_of = {value: position for position, value in enumerate(among)}
    return [position_of[value] for value in values]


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


def _on_host(value: Any, stream: Stream | None) -> Any:
    if isinstance(value, DeviceTensor):
        return value.numpy(stream=stream)
    return [_on_host(item, stream) for item in value] if isinstance(value, list) else value


class _Delivery:
    """Hands results to the caller as fresh tensors, which share memory with no feed, constant or other result."""

    def __init__(self, feeds: Sequence[Any], stream: Stream | None) -> None:
        self._stream, self._feeds = stream, feeds
        items = [item for feed in feeds if type(feed) is list for item in feed]
        self._taken = {*map(id, map(_memory, (*feeds, *items)))}

    def deliver(self, value: Any, device_id: int | None) -> Any:
        if isinstance(value, DeviceTensor):
            if device_id is None:
                return value.numpy(stream=self._stream)
            return value if self._claim(value) else value.copy(stream=self._stream)
        if isinstance(value, list):
            return [self.deliver(item, device_id) for item in value]
        if isinstance(value, np.ndarray):
            if device_id is not None and value.dtype != STRING:
                return DeviceTensor.from_numpy(value, device_id, stream=self._stream)
            return value if _is_whole_and_writable(value) and self._claim(value) else value.copy()
        return dict(value) if isinstance(value, dict) else value

    def deliver_with_targets(
        self, results: Sequence[tuple[str, Any]], out: Mapping[str, DeviceTensor], device_id: int | None
    ) -> list[Any]:
        """Every result is made fresh before any is copied, since a target may be an input that another passes on."""
        self._taken.update(id(_memory(target)) for target in out.values())
        fresh: list[Any] = [
            value if value is out.get(name) else self.deliver(value, out[name].device_id if name in out else device_id)
            for name, value in results
        ]
        named = [(name, value) for (name, _), value in zip(results, fresh, strict=True)]
        copied = {name: out[name] for name, value in named if name in out and value is not out[name]}
        if self._stream and copied and lying_on(copied, self._feeds):  # only a run that succeeds may change its inputs
            for value in fresh:
                if isinstance(value, DeviceTensor) and (write := value._block.last_write) and write.may_fail:
                    write.wait()
            if self._stream._unchecked.may_fail:
                self._stream.synchronize()
        fill_targets([(name, value, out[name]) for name, value in named if name in out], self._stream)
        return [out.get(name, value) for name, value in named]

    def _claim(self, tensor: Any) -> bool:
        memory = id(_memory(tensor))
        is_free = memory not in self._taken
        self._taken.add(memory)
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
