"""Options of a session and of a run, under onnxruntime's names."""

import copy
import difflib
import enum
import operator
import os
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from onnx_gpu.errors import Fail, InvalidArgument, OptionRefused, UnknownOptionWarning, warn_user
from onnx_gpu.model.given_weights import GivenWeights, file_key
from onnx_gpu.session.ort_value import OrtValue

_DISABLED_OPTIMIZERS = "optimization.disable_specified_optimizers"
_SESSION_CONFIG_KEYS = (
    "session.disable_cpu_ep_fallback",
    "session.model_external_initializers_file_folder_path",
    "session.optimized_model_external_initializers_file_name",
    "session.optimized_model_external_initializers_min_size_in_bytes",
    _DISABLED_OPTIMIZERS,
    # onnxruntime's settings for its own threads, allocators and optimiser. They have no effect.
    "session.disable_aot_function_inlining",
    "session.disable_double_qdq_remover",
    "session.disable_prepacking",
    "session.disable_quant_qdq",
    "session.dynamic_block_base",
    "session.enable_quant_qdq_cleanup",
    "session.force_spinning_stop",
    "session.inter_op.allow_spinning",
    "session.intra_op.allow_spinning",
    "session.intra_op_thread_affinities",
    "session.load_model_format",
    "session.qdqisint8allowed",
    "session.set_denormal_as_zero",
    "session.strict_shape_type_inference",
    "session.use_device_allocator_for_initializers",
    "session.use_env_allocators",
    "session.x64quantprecision",
    "optimization.enable_gelu_approximation",
)
_RUN_CONFIG_KEYS = ("disable_synchronize_execution_providers", "memory.enable_memory_arena_shrinkage", "gpu_graph_id")
_CPU_OPTIONS = ("arena_extend_strategy", "enable_cpu_mem_arena", "use_arena")
_SESSION_KEYWORDS = (
    *("path_or_bytes", "sess_options", "providers", "provider_options"),
    *("disabled_optimizers", "enable_fallback", "read_config_from_model"),
)

_reported: set[tuple[str, str]] = set()


class GraphOptimizationLevel(enum.IntEnum):
    """Every level but ORT_DISABLE_ALL runs all the graph passes."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True)  # so that a misspelt attribute is an error
class SessionOptions:
    graph_optimization_level: GraphOptimizationLevel = field(default=GraphOptimizationLevel.ORT_ENABLE_ALL, init=False)
    intra_op_num_threads: int = field(default=0, init=False)
    optimized_model_filepath: str | os.PathLike[str] = field(default="", init=False)
    use_deterministic_compute: bool = field(default=False, init=False)
    enable_profiling: bool = field(default=False, init=False)
    profile_file_prefix: str = field(default="onnxruntime_profile_", init=False)

    # Kept for programs written for onnxruntime. They have no effect.
    inter_op_num_threads: int = field(default=0, init=False)
    execution_mode: ExecutionMode = field(default=ExecutionMode.ORT_SEQUENTIAL, init=False)
    execution_order: ExecutionOrder = field(default=ExecutionOrder.DEFAULT, init=False)
    enable_cpu_mem_arena: bool = field(default=True, init=False)
    enable_mem_pattern: bool = field(default=True, init=False)
    enable_mem_reuse: bool = field(default=True, init=False)
    use_per_session_threads: bool = field(default=True, init=False)
    log_severity_level: int = field(default=-1, init=False)
    log_verbosity_level: int = field(default=0, init=False)
    logid: str = field(default="", init=False)

    _config: dict[str, str] = field(default_factory=dict, init=False)
    _sizes_by_name: dict[str, int] = field(default_factory=dict, init=False)
    _sizes_by_denotation: dict[str, int] = field(default_factory=dict, init=False)
    _weights: GivenWeights = field(default_factory=GivenWeights, init=False, repr=False, compare=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._config[key] = _checked_entry(key, value)
        check_session_config_key(key)

    def get_session_config_entry(self, key: str) -> str:
        if key not in self._config:
            raise RuntimeError(f"these SessionOptions have no config entry {key!r}")
        return self._config[key]

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Fix every dynamic axis of this name."""
        self._sizes_by_name[name] = _checked_size(name, size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """Fix every dynamic axis with this denotation, such as `DATA_BATCH`, in any letter case."""
        self._sizes_by_denotation[denotation.lower()] = _checked_size(denotation, size)

    def add_initializer(self, name: str, value: OrtValue) -> None:
        """Use a copy of the value in place of the model's initializer. Sessions with these options share it."""
        _add_new(self._weights.shared, {name: _host_copy(name, value)})

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        """Use copies of the values in place of initializers, whose external data is then never looked for."""
        _check_counts(names, values)
        copies = {name: _host_copy(name, value) for name, value in zip(names, values, strict=True)}
        _add_new(self._weights.external, copies)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        """Use the buffers' contents in place of the external data files that the model calls by these names."""
        _check_counts(names, buffers, lengths)
        contents = {}
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            content = buffer if isinstance(buffer, bytes) else memoryview(buffer).tobytes()
            if not 0 <= length <= len(content):
                raise OptionRefused(f"the buffer for {name!r} has {len(content):,} bytes, and not {length:,}")
            contents[file_key(name)] = content[:length]
        _add_new(self._weights.files, contents)

    def has_providers(self) -> bool:
        """Providers are given to the session, never to its options."""
        return False

    def register_custom_ops_library(self, path: str) -> None:
        raise InvalidArgument(
            f"{path!r} is built for onnxruntime's C API, which onnx_gpu does not have; "
            "register its operators through onnx_gpu.extension"
        )

    def _snapshot(self) -> "SessionOptions":
        return copy.deepcopy(self)


@dataclass(slots=True)
class RunOptions:
    terminate: bool = field(default=False, init=False)  # may be set from another thread, to stop the runs that have it

    # Kept for programs written for onnxruntime. They have no effect.
    only_execute_path_to_fetches: bool = field(default=False, init=False)
    log_severity_level: int = field(default=-1, init=False)
    log_verbosity_level: int = field(default=0, init=False)
    logid: str = field(default="", init=False)

    _config: dict[str, str] = field(default_factory=dict, init=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._config[key] = _checked_entry(key, value)
        check_run_config_key(key)

    def get_run_config_entry(self, key: str) -> str:
        if key not in self._config:
            raise RuntimeError(f"these RunOptions have no config entry {key!r}")
        return self._config[key]


def _checked_entry(key: str, value: str) -> str:
    if not isinstance(key, str) or not isinstance(value, str):
        raise TypeError(f"a config entry's key and value are strings, not {key!r} and {value!r}")
    return value


def _host_copy(name: str, value: OrtValue) -> NDArray[Any]:
    """Under `onnx-gpu exec`, onnxruntime's tools may hand the program one of their own `OrtValue`s."""
    if not hasattr(value, "is_tensor") or not value.is_tensor():
        raise TypeError(f"the value for {name!r} must be an OrtValue that holds a tensor, not {type(value).__name__}")
    return value.numpy().copy()


def _check_counts(names: Sequence[str], *lists: Sequence[object]) -> None:
    for each in lists:
        if len(each) != len(names):
            raise OptionRefused(f"there are {len(names)} names, but a list of {len(each)} goes with them")


def _add_new(given: dict[str, Any], more: dict[str, Any]) -> None:
    for name in sorted(given.keys() & more.keys()):
        raise OptionRefused(f"a value for {name!r} has already been added")
    given.update(more)


def _checked_size(name: str, size: int) -> int:
    if operator.index(size) < 0:
        raise InvalidArgument(f"the axis {name!r} cannot have a size of {size}")
    return operator.index(size)


def _flag(options: SessionOptions | RunOptions, key: str) -> bool:
    value = options._config.get(key, "0")
    if value not in ("0", "1"):
        raise InvalidArgument(f'the config entry {key} must be "0" or "1", not {value!r}')
    return value == "1"


def is_fallback_disabled(options: SessionOptions) -> bool:
    return _flag(options, "session.disable_cpu_ep_fallback")


def disable_optimizers(options: SessionOptions, names: Iterable[str]) -> None:
    if added := [names] if isinstance(names, str) else list(names):
        options._config[_DISABLED_OPTIMIZERS] = ";".join([*disabled_optimizers(options), *added])


def disabled_optimizers(options: SessionOptions) -> frozenset[str]:
    return frozenset(re.findall(r"[^;,\s]+", options._config.get(_DISABLED_OPTIMIZERS, "")))


def external_data_folder(options: SessionOptions) -> str | None:
    return options._config.get("session.model_external_initializers_file_folder_path")


def saved_data_file(options: SessionOptions) -> tuple[str | None, int]:
    """The name of the optimised model's external data, if one is asked for, and the least bytes of a tensor in it."""
    key = "session.optimized_model_external_initializers_min_size_in_bytes"
    if not (least := options._config.get(key, "1024")).isdecimal():
        raise InvalidArgument(f"the config entry {key} must be a number of bytes, not {least!r}")
    return options._config.get("session.optimized_model_external_initializers_file_name") or None, int(least)


def skips_waiting(options: RunOptions | None) -> bool:
    return options is not None and _flag(options, "disable_synchronize_execution_providers")


def shrinks_gpu_arena(options: RunOptions) -> bool:
    """The entry lists arenas, as in `cpu:0;gpu:0`."""
    return "gpu" in options._config.get("memory.enable_memory_arena_shrinkage", "")


def raise_if_terminated(run_options: RunOptions) -> None:
    if run_options.terminate:
        raise Fail("Exiting due to terminate flag being set to true.")  # onnxruntime's words, which callers match


def check_session_config_key(key: str) -> None:
    _check([key], _SESSION_CONFIG_KEYS, "session config entry")


def check_run_config_key(key: str) -> None:
    _check([key], _RUN_CONFIG_KEYS, "run config entry")


def check_cpu_options(names: Iterable[str]) -> None:
    _check(names, _CPU_OPTIONS, "option of the CPU provider")


def check_session_keywords(names: Iterable[str]) -> None:
    _check(names, _SESSION_KEYWORDS, "argument of InferenceSession")


def _check(names: Iterable[str], known: Collection[str], kind: str) -> None:
    for name in map(str, names):
        if name not in known and (kind, name) not in _reported:
            _reported.add((kind, name))
            advice = "".join(
                f"; did you mean {nearest!r}?" for nearest in difflib.get_close_matches(name, known, 1, 0.8)
            )
            warn_user(f"{name!r} is no {kind} that onnx_gpu knows, and is ignored{advice}", UnknownOptionWarning)
