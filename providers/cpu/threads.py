"""Limits the threads of numpy's BLAS, the only part of this provider that uses more than one."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import threadpoolctl

# The limit belongs to the process, and runs overlap. So the first to start saves it and the last to end restores it;
# in between, the run that started latest decides.
_lock = threading.Lock()
_limited_runs = 0
_saved: list[int] = []


@functools.cache
def _libraries() -> list[Any]:
    return list(threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers)


@contextlib.contextmanager
def limited_threads(count: int) -> Iterator[None]:
    global _limited_runs, _saved
    with _lock:
        if _limited_runs == 0:
            _saved = [library.num_threads for library in _libraries()]
        _limited_runs += 1
        for library in _libraries():
            library.set_num_threads(count)
    try:
        yield
    finally:
        with _lock:
            _limited_runs -= 1
            if _limited_runs == 0:
                for library, saved in zip(_libraries(), _saved, strict=True):
                    library.set_num_threads(saved)
