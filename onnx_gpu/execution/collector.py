"""Pauses Python's cycle collector, whose switch all threads share.

Loading and lowering make many objects that all stay alive. Searching them for cycles would add a third to the time.
"""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_pausing_threads: set[int] = set()


@contextmanager
def collection_paused() -> Iterator[None]:
    """Only a thread that found it on turns it off, and then turns it on again. So overlapping pauses all end."""
    if not gc.isenabled():
        yield
        return
    try:
        _pausing_threads.add(threading.get_ident())
        gc.disable()
        yield
    finally:
        gc.enable()
        _pausing_threads.discard(threading.get_ident())


def _end_inherited_pauses() -> None:
    if _pausing_threads:
        _pausing_threads.clear()
        gc.enable()


os.register_at_fork(after_in_child=_end_inherited_pauses)
