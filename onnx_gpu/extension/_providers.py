"""What a third-party provider implements. `onnx_gpu/session/plugins.py` finds one, and fits it to a session."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import onnx
from numpy.typing import NDArray


class ExecutionProvider(Protocol):
    """The class that an entry point in the group `onnx_gpu.providers` names. Each session makes its own instance."""

    def __init__(self, options: Mapping[str, str]) -> None:
        """Raise ValueError for a wrong option. Any other exception means that it cannot work on this machine."""

    def supports(self, model: onnx.ModelProto) -> bool:
        """Whether it can run this model of one node, for every valid shape."""

    def compile(self, model: onnx.ModelProto) -> Callable[..., Sequence[NDArray[Any]]]:
        """For a model of nodes that it supports, a function from an array for each input to the list of outputs."""
