"""Lets a thread that others wait for, such as a server's, leave compiling to another."""

from contextvars import ContextVar

may_compile = ContextVar("may_compile", default=True)


class WouldCompile(Exception):
    """The run needs a plan or a kernel that is not loaded. It can be repeated in a thread that may compile."""


def check_may_compile() -> None:
    if not may_compile.get():
        raise WouldCompile
