"""Imports CuPy on first use: that takes over a second, and the CPU provider must work without it."""

import atexit
import functools
import os
import shutil
import sys
import tempfile
from typing import Any


@functools.cache
def import_cupy() -> Any:
    if "cupy" not in sys.modules:
        _provide_cache_folder()
    import cupy

    return cupy


def _provide_cache_folder() -> None:
    """The import fails unless CuPy can make its cache's folder, which we never use. A service often has no home."""
    folder = os.environ.get("CUPY_CACHE_DIR", os.path.expanduser("~/.cupy/kernel_cache"))
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError:
        try:
            folder = tempfile.mkdtemp(prefix="cupy-")  # private, since the program's own CuPy code runs what is in it
            atexit.register(shutil.rmtree, folder, ignore_errors=True)
        except OSError:  # nothing can be written, and any folder that exists will do
            folder = os.sep
        os.environ["CUPY_CACHE_DIR"] = folder
