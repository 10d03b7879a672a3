"""Where an actor runs its model. There is no `auto`: an actor that has lost its GPU must fail, not run slowly."""

from collections.abc import Mapping
from typing import Any

import ray

from onnx_gpu.errors import EPFail, InvalidArgument
from onnx_gpu.execution.provider import CUDA
from onnx_gpu.session.provider_selection import provider_class


def check_choice(provider: str, cuda_options: Mapping[str, Any] | None) -> None:
    if provider not in ("cuda", "cpu"):
        raise InvalidArgument(f"provider must be 'cuda' or 'cpu', not {provider!r}")
    if cuda_options and provider == "cpu":
        raise InvalidArgument("cuda_options are for the CUDA provider, and the provider is 'cpu'")
    if cuda_options and "device_id" in cuda_options:
        raise InvalidArgument("cuda_options cannot have device_id: Ray gives each actor its GPU")


def require_gpu() -> None:
    """Ray shows an actor only its own GPU, as device 0. Actors that were given none might all share the first."""
    if not ray.get_gpu_ids():
        raise InvalidArgument("Ray gave this actor no GPU: ask for one with num_gpus=1, or pass provider='cpu'")
    if reason := provider_class(CUDA).why_unavailable():
        raise EPFail(f"{CUDA} is not available: {reason}\nTo run on the CPU instead, pass provider='cpu'.")
