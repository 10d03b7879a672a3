"""onnxruntime ignores an option that it does not know. We say so, once for each, since it is usually a misspelling."""

import difflib
from collections.abc import Collection, Iterable

from onnx_gpu.errors import UnknownOptionWarning, warn_user

_SESSION_CONFIG_KEYS = (
    "session.disable_cpu_ep_fallback",
    "session.model_external_initializers_file_folder_path",
    "session.optimized_model_external_initializers_file_name",
    "session.optimized_model_external_initializers_min_size_in_bytes",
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
    "optimization.disable_specified_optimizers",
    "optimization.enable_gelu_approximation",
)
_RUN_CONFIG_KEYS = ("disable_synchronize_execution_providers", "memory.enable_memory_arena_shrinkage", "gpu_graph_id")
_CPU_OPTIONS = ("arena_extend_strategy", "enable_cpu_mem_arena", "use_arena")
_SESSION_KEYWORDS = (
    *("path_or_bytes", "sess_options", "providers", "provider_options"),
    *("disabled_optimizers", "enable_fallback", "read_config_from_model"),
)

_reported: set[tuple[str, str]] = set()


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
