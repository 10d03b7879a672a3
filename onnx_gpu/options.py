"""Options of a session and of a run, under onnxruntime's names."""

import enum
from dataclasses import dataclass, field

from onnx_gpu.errors import InvalidArgument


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


@dataclass(slots=True)  # so that a misspelt attribute is an error
class SessionOptions:
    graph_optimization_level: GraphOptimizationLevel = field(default=GraphOptimizationLevel.ORT_ENABLE_ALL, init=False)
    intra_op_num_threads: int = field(default=0, init=False)

    # Kept for programs written for onnxruntime. They have no effect.
    inter_op_num_threads: int = field(default=0, init=False)
    execution_mode: ExecutionMode = field(default=ExecutionMode.ORT_SEQUENTIAL, init=False)
    enable_cpu_mem_arena: bool = field(default=True, init=False)
    enable_mem_pattern: bool = field(default=True, init=False)
    enable_mem_reuse: bool = field(default=True, init=False)
    log_severity_level: int = field(default=-1, init=False)
    log_verbosity_level: int = field(default=0, init=False)
    logid: str = field(default="", init=False)

    _config: dict[str, str] = field(default_factory=dict, init=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._config[key] = _checked_entry(key, value)

    def get_session_config_entry(self, key: str) -> str:
        if key not in self._config:
            raise RuntimeError(f"these SessionOptions have no config entry {key!r}")
        return self._config[key]


@dataclass(slots=True)
class RunOptions:
    """Kept for programs written for onnxruntime. Nothing in it has an effect."""

    log_severity_level: int = field(default=-1, init=False)
    log_verbosity_level: int = field(default=0, init=False)
    logid: str = field(default="", init=False)
    _config: dict[str, str] = field(default_factory=dict, init=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._config[key] = _checked_entry(key, value)

    def get_run_config_entry(self, key: str) -> str:
        if key not in self._config:
            raise RuntimeError(f"these RunOptions have no config entry {key!r}")
        return self._config[key]


def _checked_entry(key: str, value: str) -> str:
    if not isinstance(key, str) or not isinstance(value, str):
        raise TypeError(f"a config entry's key and value are strings, not {key!r} and {value!r}")
    return value


def is_fallback_disabled(options: SessionOptions) -> bool:
    value = options._config.get("session.disable_cpu_ep_fallback", "0")
    if value not in ("0", "1"):
        raise InvalidArgument(f'the config entry session.disable_cpu_ep_fallback must be "0" or "1", not {value!r}')
    return value == "1"


def external_data_folder(options: SessionOptions) -> str | None:
    return options._config.get("session.model_external_initializers_file_folder_path")
