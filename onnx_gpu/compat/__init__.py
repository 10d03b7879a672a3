"""Runs programs that are written for onnxruntime, unchanged.

`site/` holds a package called onnxruntime, and the metadata by which some programs check that it is installed. Putting
that folder first on the path is all that it takes, and a path, unlike an import hook, reaches child processes.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
import warnings
from pathlib import Path

__all__ = ["install"]

_SITE = str(Path(__file__).with_name("site"))


def install() -> None:
    """Make `import onnxruntime` give onnx_gpu, here and in multiprocessing's workers. Call it before that import."""
    imported = sys.modules.get("onnxruntime", sys)
    if imported is not sys and not str(getattr(imported, "__file__", "")).startswith(_SITE):
        if imported is not None:  # None is how a program blocks a module
            message = "onnxruntime was imported before onnx_gpu.compat.install(), and whoever imported it still has it"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        for name in [name for name in sys.modules if name.partition(".")[0] == "onnxruntime"]:
            del sys.modules[name]
    sys.path[:] = [_SITE, *(entry for entry in sys.path if entry != _SITE)]
    importlib.invalidate_caches()
    if "onnxruntime" not in sys.modules:
        _import_ahead_of_hooks()


def _import_ahead_of_hooks() -> None:
    """An import hook, such as that of an editable install, would be asked before the path is."""
    spec = importlib.machinery.PathFinder.find_spec("onnxruntime", [_SITE])
    assert spec is not None and spec.loader is not None
    module = sys.modules["onnxruntime"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def _environment_for_children() -> dict[str, str]:
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, [_SITE, os.environ.get("PYTHONPATH")]))}


def _real_package_folders(*inner: str) -> list[str]:
    """Where onnxruntime itself is installed too, its tools for quantising and optimising models stay importable."""
    spec = importlib.machinery.PathFinder.find_spec("onnxruntime", [entry for entry in sys.path if entry != _SITE])
    folders = [Path(folder, *inner) for folder in (spec and spec.submodule_search_locations) or ()]
    return [str(folder) for folder in folders if folder.is_dir()]
