"""Ends a run early: for `RunOptions.terminate`, and for Ctrl-C."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import TypeAlias

StopCheck: TypeAlias = Callable[[], None]  # raises if the run must end


@contextmanager
def ctrl_c_deferred(check: StopCheck | None) -> Iterator[StopCheck | None]:
    """Gives a check that also raises KeyboardInterrupt, which meanwhile only a second Ctrl-C raises anywhere else.

    A loop on the GPU spends much of the host's time in the finalizers of events and blocks. Python would drop an
    interrupt that came in one of those, and leave the finalizer half done.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield check
        return
    is_pressed = False

    def note_press(number: int, frame: FrameType | None) -> None:
        nonlocal is_pressed
        if is_pressed:
            raise KeyboardInterrupt
        is_pressed = True

    def check_both() -> None:
        if is_pressed:
            raise KeyboardInterrupt
        if check:
            check()

    signal.signal(signal.SIGINT, note_press)
    try:
        yield check_both
    except Exception:
        if not is_pressed:
            raise
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if is_pressed:
        raise KeyboardInterrupt
