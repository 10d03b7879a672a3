"""`InferenceSession`: a model, loaded and compiled for a list of providers."""

import dataclasses
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from onnx_gpu.device.stream import Stream
from onnx_gpu.device.tensor import DeviceTensor
from onnx_gpu.errors import InvalidArgument
from onnx_gpu.executor import Executor
from onnx_gpu.explain import explain
from onnx_gpu.fallback import ProviderRequest, choose_providers, report_cpu_fallback
from onnx_gpu.feeds import FeedChecker
from onnx_gpu.graph.passes import optimize
from onnx_gpu.graph.resolve import resolve
from onnx_gpu.graph.structure import make_constant
from onnx_gpu.graph.types import type_of
from onnx_gpu.model.loader import LoadedModel, ModelFile, ModelSource
from onnx_gpu.model.signature import NodeArg
from onnx_gpu.options import (
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    external_data_folder,
    is_fallback_disabled,
)
from onnx_gpu.provider import CPU
from onnx_gpu.targets import check_targets

_MAX_OUTPUT_CHOICES = 64


class InferenceSession:
    """Runs one model. Any number of threads may call `run` at once.

    Without `providers` it uses CUDA where that works, and otherwise the CPU; `get_providers` says which. A provider is
    a name or a `(name, options)` pair, and the CPU provider always follows the others, as their fallback.
    """

    def __init__(
        self,
        path_or_bytes: ModelSource,
        sess_options: SessionOptions | None = None,
        providers: Sequence[ProviderRequest] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        options = SessionOptions() if sess_options is None else sess_options
        if not isinstance(options, SessionOptions):
            raise TypeError(f"sess_options must be an onnx_gpu.SessionOptions, not {type(options).__name__}")
        self._optimizes = options.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL
        self._fallback_disabled = is_fallback_disabled(options)
        model_file = ModelFile(path_or_bytes, external_data_folder(options))
        self._providers, self._unavailable = choose_providers(
            providers, provider_options, options.intra_op_num_threads, self._fallback_disabled
        )
        self._device_id = next((each.device_id for each in self._providers if each.device_id is not None), None)

        model = model_file.load()
        self._executor = self._compile(model, overridden=frozenset())
        self._inputs, self._overridable = model.inputs, model.overridable
        self._outputs = [
            dataclasses.replace(argument, _type=argument._type or type_of(value))
            for argument, value in zip(model.outputs, self._executor.outputs, strict=True)
        ]
        self._output_positions = {argument.name: position for position, argument in enumerate(self._outputs)}
        self._feed_checker = FeedChecker(self._inputs, self._overridable, self._device_id)
        self._direct_runs: dict[tuple[str, ...], Callable[[Sequence[Any]], list[Any]] | None] = {}

        # Many exporters list every weight as an input, and hardly any feed overrides one. So they are compiled as
        # constants, and the model is compiled again for a feed that does.
        self._model_file = model_file if self._overridable else None
        self._overriding: dict[frozenset[str], Executor] = {}
        self._overriding_lock = threading.Lock()

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
        *,
        device_outputs: bool = False,
        stream: Stream | None = None,
        out: Mapping[str, DeviceTensor] | None = None,
    ) -> list[Any]:
        """Compute the named outputs, or all of them, as fresh tensors.

        The feed may hold numpy arrays and `DeviceTensor`s. With `device_outputs` the results are `DeviceTensor`s too.
        Given a `stream` as well, the run is queued on it and returns without waiting; an error that it then meets is
        raised by the next synchronise, host read or run.

        An output that is named in `out` is written to that tensor, which may be one of the inputs.
        """
        if not device_outputs and stream is None and out is None:
            direct_run = self._direct_run(output_names)
            if direct_run and (arrays := self._feed_checker.plain_arrays(input_feed)) is not None:
                return direct_run(arrays)
        wanted = self._positions_of(output_names)
        feed = self._feed_checker.check(input_feed)
        if device_outputs or stream is not None or out:
            self._check_device_request(stream)
        if out is not None:
            check_targets(out, [self._outputs[position] for position in wanted], self._device_id)
        executor = self._executor if len(feed) == len(self._inputs) else self._executor_overriding(feed)
        feeds = [feed[value.name or ""] for value in executor.inputs]
        return executor.run(feeds, wanted, self._device_id if device_outputs else None, stream, out or {})

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._overridable)

    def get_providers(self) -> list[str]:
        """The providers in use, the preferred one first."""
        return [provider.name for provider in self._providers]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {provider.name: dict(provider.options) for provider in self._providers}

    def explain(self, input_feed: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Where each node runs and why, and the launches and planned memory of the latest run, as JSON-ready data.

        Launches and memory depend on shapes. Given a feed, this runs it first.
        """
        if input_feed is not None:
            self.run(None, input_feed)
        return explain(self._executor, self._providers, self._unavailable)

    def _compile(self, model: LoadedModel, overridden: frozenset[str]) -> Executor:
        for value in list(model.graph.inputs):
            if value.name in model.defaults and value.name not in overridden:
                model.graph.inputs.remove(value)
                make_constant(value, model.defaults[value.name])
        resolve(model, self._is_claimed)
        if self._optimizes:
            optimize(model.graph, host=next(provider for provider in self._providers if provider.name == CPU))
        executor = Executor(model.graph, [argument.name for argument in model.outputs], self._providers)
        if not overridden or self._fallback_disabled:  # one warning is enough
            report_cpu_fallback(executor.placements, self._fallback_disabled)
        return executor

    def _is_claimed(self, node: ir.Node) -> bool:
        """Only the first provider counts: a function's body on it is better than the whole operator on a fallback."""
        return self._providers[0].implements(node)

    def _executor_overriding(self, feed: Mapping[str, Any]) -> Executor:
        names = frozenset(argument.name for argument in self._overridable if argument.name in feed)
        with self._overriding_lock:
            if names not in self._overriding:
                assert self._model_file is not None
                # Each holds its own copy of the weights, so only the latest is kept.
                self._overriding = {names: self._compile(self._model_file.load(), names)}
            return self._overriding[names]

    def _direct_run(self, output_names: Sequence[str] | None) -> Callable[[Sequence[Any]], list[Any]] | None:
        if isinstance(output_names, str):
            return None
        key = tuple(output_names) if output_names else ()
        if key not in self._direct_runs:
            if len(self._direct_runs) >= _MAX_OUTPUT_CHOICES:
                return None
            self._direct_runs[key] = self._executor.direct_run(self._positions_of(key))
        return self._direct_runs[key]

    def _positions_of(self, output_names: Sequence[str] | None) -> Sequence[int]:
        if isinstance(output_names, str):
            raise TypeError(f"output_names must be a list of names or None; write [{output_names!r}]")
        if not output_names:
            return range(len(self._outputs))
        for name in output_names:
            if name not in self._output_positions:
                raise InvalidArgument(
                    f"the model has no output {name!r}; its outputs are {list(self._output_positions)}"
                )
        return [self._output_positions[name] for name in output_names]

    def _check_device_request(self, stream: Stream | None) -> None:
        if self._device_id is None:
            causes = "".join(f"; {name} is not available: {why}" for name, why in self._unavailable.items())
            raise InvalidArgument(
                f"device_outputs, stream and out need a session on a GPU, and this is on the CPU{causes}"
            )
        if stream is not None and not isinstance(stream, Stream):
            raise TypeError(f"stream must be an onnx_gpu.Stream, not {type(stream).__name__}; see Stream.from_pointer")
        if stream is not None and stream.device_id != self._device_id:
            raise InvalidArgument(
                f"the stream is on GPU {stream.device_id}, but the session is on GPU {self._device_id}"
            )
