"""Locks that belong to the process."""

import os
import threading
from contextlib import AbstractContextManager


def lock_that_forks_wait_for() -> AbstractContextManager[object]:
    """A child would otherwise inherit it held, by a thread that it does not have. Make inner locks first."""
    lock = threading.Lock()
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock
