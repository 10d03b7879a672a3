"""`InferenceSession`: a model, loaded and compiled for a list of providers."""

import contextlib
import logging
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn, Self

from onnx_gpu.device.stream import Stream
from onnx_gpu.errors import Fail
from onnx_gpu.execution.profiling import Profiler
from onnx_gpu.model.given_weights import GivenWeights
from onnx_gpu.model.loader import ModelSource, reopenable
from onnx_gpu.model.signature import ModelMetadata, NodeArg
from onnx_gpu.session.compiled_model import CompiledModel, open_model
from onnx_gpu.session.executor import Executor
from onnx_gpu.session.explain import explain
from onnx_gpu.session.io_binding import IOBinding, run_bound
from onnx_gpu.session.options import (
    RunOptions,
    SessionOptions,
    check_session_keywords,
    disable_optimizers,
)
from onnx_gpu.session.ort_value import OrtValue, wrapped
from onnx_gpu.session.provider_selection import ProviderRequest

_ASYNC_THREADS = 4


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
        **kwargs: Any,
    ) -> None:
        check_session_keywords(kwargs)
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(f"sess_options must be an onnx_gpu.SessionOptions, not {type(sess_options).__name__}")
        options = self._options = (sess_options or SessionOptions())._snapshot()
        disable_optimizers(options, kwargs.get("disabled_optimizers") or ())
        self._profiler = Profiler(options.profile_file_prefix) if options.enable_profiling else None
        self._profiling_start_ns = self._profiler.start_time_ns if self._profiler else 0
        if self._profiler:  # many programs never end it, and expect the file when the session goes
            weakref.finalize(self, self._profiler.end)
        self._async_pool: ThreadPoolExecutor | None = None
        self._lock = threading.Lock()
        _sessions.add(self)

        # These two are private in onnxruntime as well, but programs read them.
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        with self._span("model_loading_uri" if self._model_path else "model_loading_array"):
            self._source = reopenable(path_or_bytes)
            model_file = open_model(self._source, self._options)
        self._metadata = model_file.metadata
        with self._span("session_initialization"):
            self._compiled_model: CompiledModel | None = CompiledModel(model_file, options, providers, provider_options)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
        *,
        device_outputs: bool = False,
        stream: Stream | None = None,
        out: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """Compute the named outputs, or all of them, as fresh tensors.

        The feed may hold numpy arrays and GPU tensors. With `device_outputs` the results are `DeviceTensor`s.
        Given a `stream` as well, the run is queued on it and returns without waiting; an error that it then meets is
        raised by the next synchronise, host read or run.

        An output that is named in `out` is written to that GPU tensor, which may be one of the inputs.
        """
        model = self._compiled_model or self._open_or_raise()
        if run_options is not None and not isinstance(run_options, RunOptions):
            raise TypeError(f"run_options must be an onnx_gpu.RunOptions, not {type(run_options).__name__}")
        return model.run(output_names, input_feed, run_options, self._profiler, device_outputs, stream, out)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """The results are on the host, as onnxruntime's are."""
        return list(map(wrapped, self.run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Run in another thread, and there call `callback(results, user_data, error)`, where no error is `""`.

        A wrong feed or output name raises at once. Leave the feed's arrays unchanged until the callback.
        """
        model = self._open_or_raise()
        model.positions_of(output_names)
        names, feed = list(output_names or ()), dict(input_feed)
        model.feed_checker.check(feed, model.user_stream)

        def run_and_report() -> None:
            try:
                results, problem = model.run(names, feed, run_options, self._profiler), ""
            except Exception as error:
                results, problem = [], str(error) or type(error).__name__
            try:
                callback(results, user_data, problem)
            except Exception:
                logging.getLogger("onnx_gpu").exception("The callback of run_async failed")

        with self._lock:
            self._async_pool = self._async_pool or ThreadPoolExecutor(_ASYNC_THREADS, "onnx_gpu")
            self._async_pool.submit(run_and_report)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        run_bound(iobinding, self, run_options, self._profiler)

    def get_inputs(self) -> list[NodeArg]:
        return list(self._open_or_raise().inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._open_or_raise().outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._open_or_raise().overridable)

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_session_options(self) -> SessionOptions:
        """A copy of the options as they were when the session was made."""
        return self._options._snapshot()

    def get_providers(self) -> list[str]:
        """The providers in use, the preferred one first."""
        return [provider.name for provider in self._open_or_raise().providers]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {provider.name: dict(provider.options) for provider in self._open_or_raise().providers}

    def set_providers(
        self,
        providers: Sequence[ProviderRequest] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Load the model again, for other providers. If that fails, the session stays as it was."""
        self._open_or_raise()
        self._compiled_model = CompiledModel(
            open_model(self._source, self._options), self._options, providers, provider_options
        )

    def disable_fallback(self) -> None:
        """Has no effect. A run that fails on the GPU always raises, and never moves the session to the CPU."""

    def enable_fallback(self) -> None:
        """Has no effect, like `disable_fallback`."""

    def end_profiling(self) -> str:
        """Write the trace and return its file name, or `""` if there is none."""
        name = profiler.end() if (profiler := self._profiler) else ""
        self._profiler = None
        return name

    def get_profiling_start_time_ns(self) -> int:
        return self._profiling_start_ns

    def explain(self, input_feed: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Where each node runs and why, and the launches and planned memory of the latest run, as JSON-ready data.

        Launches and memory depend on shapes. Given a feed, this runs it first.
        """
        if input_feed is not None:
            self.run(None, input_feed)
        model = self._open_or_raise()
        return explain(model.executor, model.providers, model.unavailable)

    def close(self) -> None:
        """Let go of the model and its memory. Runs that have begun still finish, and their results stay valid."""
        self._compiled_model, self._source, self._model_bytes = None, b"", None
        self._options._weights = GivenWeights()
        with self._lock:
            if self._async_pool:
                self._async_pool.shutdown(wait=False)
                self._async_pool = None
        self.end_profiling()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> NoReturn:
        raise TypeError("an InferenceSession cannot be pickled; make one in each process")

    @property
    def _providers(self) -> list[str]:  # programs read this and the next, as they do `_model_path`
        return self.get_providers()

    @property
    def _provider_options(self) -> dict[str, dict[str, str]]:
        return self.get_provider_options()

    @property
    def _executor(self) -> Executor:
        return self._open_or_raise().executor

    def _open_or_raise(self) -> CompiledModel:
        if (model := self._compiled_model) is None:
            raise Fail("the session is closed")
        return model

    def _span(self, name: str) -> contextlib.AbstractContextManager[object]:
        return self._profiler.span(name) if self._profiler else contextlib.nullcontext()


_sessions: weakref.WeakSet[InferenceSession] = weakref.WeakSet()


def _forget_other_threads() -> None:
    """A forked child has none of them: not the pools' workers, nor whoever held a lock."""
    for session in _sessions:
        session._lock, session._async_pool = threading.Lock(), None
        if model := getattr(session, "_compiled_model", None):
            model.overriding_lock = threading.Lock()


os.register_at_fork(after_in_child=_forget_other_threads)
