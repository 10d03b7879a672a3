"""The threads of numpy's BLAS, the only part of this provider that uses more than one."""

import functools
from typing import Any

import threadpoolctl

from onnx_gpu._util import lock_that_forks_wait_for

# The limit belongs to the process, and runs overlap. So the first to start saves it and the last to end restores it;
# in between, the run that started latest decides, unless one is under way that must have a single thread.
_lock = lock_that_forks_wait_for()
_limited_runs = _single_runs = 0
_saved: list[int] = []


@functools.cache
def blas_libraries() -> list[Any]:
    return list(threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers)


def blas_threads() -> list[int]:
    """How many threads each library would use now."""
    return [library.num_threads for library in blas_libraries()]


class ThreadLimit:
    """A context manager that any number of runs may be in at once."""

    def __init__(self, count: int, is_deterministic: bool = False) -> None:
        """How BLAS shares out a product decides its rounding, so a deterministic run has one thread throughout."""
        self._count, self._is_single = count, is_deterministic

    def __enter__(self) -> None:
        global _limited_runs, _single_runs, _saved
        with _lock:
            if _limited_runs == 0:
                _saved = blas_threads()
            _limited_runs += 1
            _single_runs += self._is_single
            for library in blas_libraries():
                _set_threads(library, 1 if _single_runs else self._count)

    def __exit__(self, *exception: object) -> None:
        global _limited_runs, _single_runs
        with _lock:
            _limited_runs -= 1
            _single_runs -= self._is_single
            if _limited_runs == 0:
                for library, saved in zip(blas_libraries(), _saved, strict=True):
                    _set_threads(library, saved)


def _set_threads(library: Any, count: int) -> None:
    """Recent threadpoolctl gives OpenBLAS to the first thread that sets a limit, and silently ignores the others."""
    if library.num_threads == count:
        return
    give_up_control = getattr(library, "clear_controlling_thread", lambda force: None)
    give_up_control(force=True)
    library.set_num_threads(count)
    give_up_control(force=False)
