"""Two helpers that belong to no layer."""

import operator
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any


def picker(keys: Sequence[Any]) -> Callable[[Any], tuple[Any, ...]]:
    """Like `operator.itemgetter`, but it gives a tuple for any number of keys."""
    if len(keys) > 1:
        return operator.itemgetter(*keys)
    if keys:
        (key,) = keys
        return lambda items: (items[key],)
    return lambda items: ()


def lock_that_forks_wait_for() -> AbstractContextManager[object]:
    """A child would otherwise inherit it held, by a thread that it does not have. Make inner locks first."""
    lock = threading.Lock()
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock
