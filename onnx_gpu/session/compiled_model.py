"""A model compiled for one list of providers: all that a session lets go of when it is closed or changes providers."""

import dataclasses
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from onnx_gpu.device.device import Device, charged_to, get_device
from onnx_gpu.device.stream import Stream
from onnx_gpu.device.tensor import forms_of
from onnx_gpu.errors import InvalidArgument
from onnx_gpu.execution.collector import collection_paused
from onnx_gpu.execution.profiling import Profiler
from onnx_gpu.execution.provider import CPU, CUDA, Provider
from onnx_gpu.graph.passes import MERGING, optimize
from onnx_gpu.graph.resolve import resolve
from onnx_gpu.ir.node_names import check_names, split_names
from onnx_gpu.ir.structure import make_constant
from onnx_gpu.ir.types import type_of
from onnx_gpu.model.loader import LoadedModel, ModelFile, ModelSource
from onnx_gpu.operators.failures import reporting_exhaustion
from onnx_gpu.session.executor import Executor
from onnx_gpu.session.feeds import FeedChecker, adopt_targets
from onnx_gpu.session.options import (
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    check_cpu_options,
    disabled_optimizers,
    external_data_folder,
    is_fallback_disabled,
    saved_data_file,
    shrinks_gpu_arena,
    skips_waiting,
)
from onnx_gpu.session.provider_selection import (
    ProviderRequest,
    choose_providers,
    report_cpu_fallback,
    requested_options,
)

_MAX_KEYS = 256


class CompiledModel:
    """Nothing that it holds leads back to it or to the device's memory in a cycle, so all goes with its last user."""

    _device: Device | None = None

    def __init__(
        self,
        model_file: ModelFile,
        options: SessionOptions,
        providers: Sequence[ProviderRequest] | None,
        provider_options: Sequence[Mapping[str, Any]] | None,
    ) -> None:
        self._optimizes = options.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL
        self._disabled = disabled_optimizers(options)
        self._fallback_disabled = is_fallback_disabled(options)
        self.providers, self.unavailable = choose_providers(
            providers,
            provider_options,
            options.intra_op_num_threads,
            self._fallback_disabled,
            bool(options.use_deterministic_compute),
        )
        check_cpu_options(requested_options(providers, provider_options).get(CPU, {}))
        gpu = next((provider for provider in self.providers if provider.name == CUDA), None)
        self.device_id = gpu.device_id if gpu else None
        self._device = None if self.device_id is None else get_device(self.device_id)
        stream = int(gpu.options["user_compute_stream"]) if gpu else 0
        self.user_stream = Stream.from_pointer(stream, self.device_id or 0) if stream else None

        with collection_paused():
            model = model_file.load()
            self.executor = self._compile(model, overridden=frozenset())
        self.inputs, self.overridable = model.inputs, model.overridable
        self.outputs = [
            dataclasses.replace(argument, _type=argument._type or type_of(value))
            for argument, value in zip(model.outputs, self.executor.outputs, strict=True)
        ]
        self._output_positions = {argument.name: position for position, argument in enumerate(self.outputs)}
        self.feed_checker = FeedChecker(self.inputs, self.overridable, self.device_id)
        # The keys of runs that passed the checks and needed no conversion, each with itself and its route.
        self._checked: dict[object, tuple[object, Any]] = {}
        self._latest: tuple[object, Any] = (), None  # comparing keys costs less than hashing them
        self._all_outputs = tuple(range(len(self.outputs)))

        # Many exporters list every weight as an input, and hardly any feed overrides one. So they are compiled as
        # constants, and the model is compiled again for a feed that does.
        self._model_file = model_file if self.overridable else None
        self._overriding: dict[frozenset[str], Executor] = {}
        self.overriding_lock = threading.Lock()
        if options.optimized_model_filepath:
            self._save_optimized(model_file, options)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if (device := self._device) and not is_finalizing():
            vars(self).clear()  # first, so that the arena has the blocks back
            device.trim()

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None,
        profiler: Profiler | None,
        device_outputs: bool = False,
        stream: Stream | None = None,
        out: Mapping[str, Any] | None = None,
        waits: bool = False,
    ) -> list[Any]:
        """`waits` says that the caller will wait for the stream. The parts then do, and can mend what they find."""
        wanted = self._all_outputs if output_names is None else self.positions_of(output_names)
        if stream is not None and not (isinstance(stream, Stream) and stream.device_id == self.device_id):
            raise self._wrong_device_request(stream)
        queue, start_ns = stream, 0
        if stream is None and self.user_stream:
            queue, waits = self.user_stream, not skips_waiting(run_options)
        try:
            feeds, targets = self.feed_checker.in_order(input_feed), out
            key: object = None  # all that the checks and the route follow from
            if feeds is not None:
                if out is None:
                    key = forms_of(feeds), wanted, device_outputs
                elif type(out) is dict:
                    key = forms_of([*feeds, *out.values()], True), wanted, device_outputs, *out
            latest = self._latest
            if known := (latest if key == latest[0] else self._checked.get(key)):
                key, route = self._latest = known  # the same key object, which a part compares at no cost
            else:
                if self.device_id is None and (device_outputs or out):
                    raise self._wrong_device_request(stream)
                executor = self.executor
                if feeds is None or not self.feed_checker.are_ready(feeds):
                    key, (executor, feeds) = None, self._convert(input_feed, queue)
                targets = None if out is None else adopt_targets(out, self.outputs, wanted, self.device_id, queue)
                route = executor.route(wanted, self.device_id if device_outputs else None, (*(out or ()),))
                if key:
                    if len(self._checked) >= _MAX_KEYS:
                        self._checked.clear()
                    self._latest = self._checked[key] = key, route
            if profiler:
                start_ns = time.perf_counter_ns()
            results: list[Any] = route.run(feeds, key, queue, targets, run_options, profiler, waits)
            if waits and queue and queue is not stream:
                queue.synchronize()
        except MemoryError as error:
            feeds = None  # they and the frames hold memory that a handler which tries a smaller input needs
            traceback.clear_frames(error.__traceback__)
            with reporting_exhaustion("running the model"):
                raise
        finally:
            if start_ns and profiler:
                profiler.record_span("model_run", start_ns)
        if run_options and self._device and shrinks_gpu_arena(run_options):
            self._device.arena.shrink()
        return list(map(out.get, route.names, results)) if targets is not out and out else results

    def _convert(self, input_feed: Mapping[str, Any], stream: Stream | None) -> tuple[Executor, list[Any]]:
        with charged_to(self.executor.budget):
            feed = self.feed_checker.check(input_feed, stream)
        executor = self.executor
        if len(feed) > len(self.inputs):
            names = frozenset(argument.name for argument in self.overridable if argument.name in feed)
            with self.overriding_lock:
                if names not in self._overriding:
                    assert self._model_file is not None
                    # Each holds its own copy of the weights on the host, so only the latest is kept.
                    self._overriding = {names: self._compile(self._model_file.load(), names)}
                executor = self._overriding[names]
        return executor, [feed[value.name or ""] for value in executor.inputs]

    def positions_of(self, output_names: Sequence[str] | None) -> tuple[int, ...]:
        if isinstance(output_names, str):
            raise TypeError(f"output_names must be a list of names or None; write [{output_names!r}]")
        if not output_names:
            return self._all_outputs
        for name in output_names:
            if name not in self._output_positions:
                raise InvalidArgument(
                    f"the model has no output {name!r}; its outputs are {list(self._output_positions)}"
                )
        return tuple(map(self._output_positions.__getitem__, output_names))

    def _wrong_device_request(self, stream: object) -> Exception:
        if self.device_id is None:
            causes = "".join(f"; {name} is not available: {why}" for name, why in self.unavailable.items())
            return InvalidArgument(
                f"device_outputs, stream and out need a session on a GPU, and this is on the CPU{causes}"
            )
        if not isinstance(stream, Stream):
            return TypeError(f"stream must be an onnx_gpu.Stream, not {type(stream).__name__}; see Stream.from_pointer")
        return InvalidArgument(f"the stream is on GPU {stream.device_id}, but the session is on GPU {self.device_id}")

    def _compile(self, model: LoadedModel, overridden: frozenset[str]) -> Executor:
        executor = compile_graph(model, self.providers, overridden, optimizes=self._optimizes, disabled=self._disabled)
        if not overridden or self._fallback_disabled:  # one warning is enough
            report_cpu_fallback(executor.placements, self._fallback_disabled)
        return executor

    def _save_optimized(self, model_file: ModelFile, options: SessionOptions) -> None:
        """From a graph of its own, since the bodies that replace operators for a provider may need a newer opset."""
        from onnx_gpu.model.saving import save_model

        model, path = model_file.load(), Path(options.optimized_model_filepath)
        if path.suffix.lower() == ".ort":
            raise InvalidArgument(f"onnx_gpu does not write the .ort format; give {str(path)!r} the suffix .onnx")
        resolve(model, is_claimed=lambda node: True)
        if self._optimizes:
            # Tools that fuse layers by pattern, as onnxruntime's do, expect each layer to keep its own nodes.
            optimize(model.graph, _host_among(self.providers), self._disabled | {MERGING})
        save_model(model, model_file.header(), path, *saved_data_file(options))


def open_model(source: ModelSource, options: SessionOptions) -> ModelFile:
    sizes = options._sizes_by_name, options._sizes_by_denotation
    return ModelFile(source, external_data_folder(options), *sizes, options._weights)


def compile_graph(
    model: LoadedModel,
    providers: Sequence[Provider],
    fed: Collection[str],
    *,
    optimizes: bool = True,
    disabled: Collection[str] = (),
) -> Executor:
    """An initializer that is also an input becomes a constant, unless it is among the names that are `fed`."""
    for value in list(model.graph.inputs):
        if value.name in model.defaults and value.name not in fed:
            model.graph.inputs.remove(value)
            make_constant(value, model.defaults[value.name])
    # Only the first provider counts: a function's body on it is better than the whole operator on a fallback.
    resolve(model, is_claimed=providers[0].implements, providers=providers)
    for provider in providers:  # before the passes, which remove nodes that the user can see in the file
        if provider.name == CUDA:
            check_names(model.graph, split_names(provider.options.get("fp32_nodes", "")), "the CUDA option fp32_nodes")
    if optimizes:
        optimize(model.graph, _host_among(providers), disabled, keeps_codes=providers[0].name == CUDA)
    return Executor(model.graph, [argument.name for argument in model.outputs], providers)


def _host_among(providers: Sequence[Provider]) -> Provider:
    return next(provider for provider in providers if provider.name == CPU)
