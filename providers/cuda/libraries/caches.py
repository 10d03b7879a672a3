"""All that the bindings remember for the process: setups, the choices behind them, and descriptors."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

from onnx_gpu._util import BoundedCache

_Function = TypeVar("_Function", bound=Callable[..., Any])

CAPACITY = 4096  # of each cache: some eighty input shapes of a model with fifty different layers

_clearers: list[Callable[[], None]] = []


def remembered(function: _Function) -> _Function:
    """Keeps the most recently used results. Threads share them, so they must never change."""
    cached = functools.lru_cache(CAPACITY)(function)
    _clearers.append(cached.cache_clear)
    return cast(_Function, cached)


def remembered_choices() -> BoundedCache[Hashable, Any]:
    """For what a heuristic chose for each neighbourhood of problems. The lock of a `SetupCache` guards it."""
    choices = BoundedCache[Hashable, Any](CAPACITY)
    _clearers.append(choices.clear)
    return choices


def magnitude(size: int) -> int:
    """Equal for sizes up to the same power of two. Further apart, the best tile size changes."""
    return (size - 1).bit_length()


def forget_setups() -> None:
    """Make the next problems cost what they would in a new process, less the check at first use. For measurements."""
    for clear in _clearers:
        clear()
