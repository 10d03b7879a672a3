"""Runs programs that are written for onnxruntime, unchanged.

`site/` holds a package called onnxruntime, and the metadata by which some programs check that it is installed. Putting
that folder first on the path is all that it takes, and a path, unlike an import hook, reaches child processes.
The hook there serves only the tools that need the real package.
"""

import importlib
import os
import sys
import warnings
from pathlib import Path

__all__ = ["install"]

_SITE = str(Path(__file__).with_name("site"))


def install() -> None:
    """Make `import onnxruntime` give onnx_gpu, here and in multiprocessing's workers. Call it before that import."""
    sys.path[:] = [_SITE, *(entry for entry in sys.path if entry != _SITE)]
    importlib.invalidate_caches()
    hook = importlib.import_module("_onnx_gpu_import_hook")
    hook.install()
    imported = sys.modules.get("onnxruntime", sys)
    if imported is not sys and not str(getattr(getattr(imported, "__spec__", None), "origin", "")).startswith(_SITE):
        if imported is not None:  # None is how a program blocks a module
            message = "onnxruntime was imported before onnx_gpu.compat.install(), and whoever imported it still has it"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        for name in [name for name in sys.modules if name.partition(".")[0] == "onnxruntime"]:
            # Its compiled module cannot be loaded twice.
            sys.modules[name.replace("onnxruntime", hook.REAL_NAME, 1)] = sys.modules.pop(name)
    importlib.import_module("onnxruntime")


def environment_for_children() -> dict[str, str]:
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, [_SITE, os.environ.get("PYTHONPATH")]))}
