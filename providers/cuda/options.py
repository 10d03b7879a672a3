"""The CUDA provider's options. Each may be given as a string, as onnxruntime's are."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from onnx_gpu.errors import InvalidArgument
from onnx_gpu.ir.node_names import join_names, split_names

# onnxruntime's options for choices that do not arise here. They are accepted, and have no effect.
_IGNORED = (
    "arena_extend_strategy",
    "cudnn_conv1d_pad_to_nc1d",
    "cudnn_conv_algo_search",
    "cudnn_conv_use_max_workspace",
    "do_copy_in_default_stream",
    "enable_cudnn",
    "enable_skip_layer_norm_strict_mode",
    "external_data_loader_reading_threads",
    "fuse_conv_bias",
    "gpu_device_mem_limit",
    "gpu_external_alloc",
    "gpu_external_empty_cache",
    "gpu_external_free",
    "has_user_compute_stream",
    "prefer_nhwc",
    "sdpa_kernel",
    "tunable_op_enable",
    "tunable_op_max_tuning_duration_ms",
    "tunable_op_tuning_enable",
    "use_ep_level_unified_stream",
)
_UNLIMITED = 2**64 - 1  # onnxruntime's default
_FLAGS = {"1": True, "true": True, "0": False, "false": False}
_PRECISIONS = ("fp32", "fp16", "bf16")
_SHOWN_IF_SET = ("fp32_nodes", "user_compute_stream")


@dataclass(frozen=True)
class CudaOptions:
    device_id: int = 0
    use_tf32: bool = True
    enable_cuda_graph: bool = True
    gpu_mem_limit: int = _UNLIMITED
    precision: str = "fp32"
    fp32_nodes: tuple[str, ...] = ()
    user_compute_stream: int = 0  # a `cudaStream_t`, or 0 for none

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "CudaOptions":
        defaults = vars(cls())
        for name in given:
            if name not in defaults and name not in _IGNORED:
                nearest = difflib.get_close_matches(str(name), [*defaults, *_IGNORED], n=1)
                advice = f"did you mean {nearest[0]!r}?" if nearest else f"it has {', '.join(defaults)}"
                raise InvalidArgument(f"the CUDA provider has no option {name!r}; {advice}")
        return cls(**{name: _parse(name, given[name], type(defaults[name])) for name in defaults if name in given})

    def as_strings(self) -> dict[str, str]:
        given = {name: value for name, value in vars(self).items() if value or name not in _SHOWN_IF_SET}
        return {name: _format(value) for name, value in given.items()}


def _format(value: Any) -> str:
    return value if isinstance(value, str) else join_names(value) if isinstance(value, tuple) else str(int(value))


def _parse(name: str, value: Any, kind: type) -> Any:
    if kind is tuple and isinstance(value, str):
        return split_names(value)
    if kind is tuple and isinstance(value, list | tuple | set) and all(isinstance(each, str) for each in value):
        return split_names(join_names(value))
    text = str(value).strip().lower()
    if kind is bool and text in _FLAGS:
        return _FLAGS[text]
    if kind is int and text.isdecimal():
        return int(text)
    if name == "user_compute_stream" and re.fullmatch("0x[0-9a-f]+", text):
        return int(text, 16)
    if kind is str and text in _PRECISIONS:
        return text
    wanted = {
        bool: "0 or 1",
        int: "a whole number, not negative",
        str: f"one of {', '.join(_PRECISIONS)}",
        tuple: "names of nodes, in a list or between commas",
    }[kind]
    raise InvalidArgument(f"the CUDA option {name} must be {wanted}, not {value!r}")
