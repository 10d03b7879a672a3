"""What a part tells `explain`."""

from dataclasses import dataclass, field
from typing import Any

from onnx_gpu.providers.cuda.kernel_cache import KernelSource
from onnx_gpu.providers.cuda.planning.binding import Binding


@dataclass
class Statistics:
    """A part's counts since it was compiled, the ways in which it had to degrade, and what its latest run did."""

    lowerings: int = 0
    bindings: int = 0
    captures: int = 0
    kernels: set[KernelSource] = field(default_factory=set)
    fallbacks: list[str] = field(default_factory=list)
    # No key may lead back here: a cycle would keep the session's memory until the collector came.
    latest_activity: dict[object, Binding | dict[str, Any]] = field(default_factory=dict)
