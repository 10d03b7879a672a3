"""Keeps the real onnxruntime, where it is installed, within reach of the tools that need it.

Every Python under `onnx-gpu exec` imports this as it starts, so it uses only the standard library, and little of that.
"""

from __future__ import annotations

import builtins
import importlib
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import ModuleType
    from typing import Any

SITE = os.path.dirname(os.path.abspath(__file__))
NAME = "onnxruntime"
REAL_NAME = "_real_onnxruntime"  # under which the real package is imported, beside ours

_HELPER = "onnxruntime.transformers.io_binding_helper"


def spec_beyond_site(name: str) -> ModuleSpec | None:
    """Of the module that this name would give, were our folder not first on the path."""
    spec = PathFinder.find_spec(name, [entry for entry in sys.path if os.path.abspath(entry) != SITE])
    return spec if spec and spec.origin else None


def real_folder() -> str | None:
    spec = spec_beyond_site(NAME)
    return spec.submodule_search_locations[0] if spec and spec.submodule_search_locations else None


def real_module(name: str) -> ModuleType:
    """Such as `onnxruntime.capi`. Raises ImportError where there is none."""
    return importlib.import_module(REAL_NAME + name[len(NAME) :])


def install() -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def uninstall() -> None:
    if _Finder in sys.meta_path:
        sys.meta_path.remove(_Finder)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if name == NAME:
            # onnxruntime_genai and others ask the spec for the first folder, and load the C library from there.
            spec, folder = PathFinder.find_spec(NAME, [SITE]), real_folder()
            if spec and spec.submodule_search_locations and folder:
                spec.submodule_search_locations.insert(0, folder)
            return spec
        if name == _HELPER:  # the real one cannot be imported without torch
            return PathFinder.find_spec(name, [os.path.join(SITE, NAME, "transformers")])
        if name == REAL_NAME:
            folder = real_folder()
            return _with_own_imports(name, os.path.join(folder, "__init__.py"), [folder]) if folder else None
        if name.startswith(REAL_NAME + "."):
            spec = PathFinder.find_spec(name, path)
            if spec and spec.origin and isinstance(spec.loader, SourceFileLoader):
                return _with_own_imports(name, spec.origin, spec.submodule_search_locations)
        return None


def _with_own_imports(name: str, file: str, folders: list[str] | None) -> ModuleSpec:
    spec = ModuleSpec(name, _RealLoader(name, file), origin=file)
    spec.submodule_search_locations, spec.has_location = folders, True
    return spec


class _RealLoader(SourceFileLoader):
    """The real package's modules import each other as `onnxruntime`, which must not give them ours."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = dict(vars(builtins), __import__=_import_real)
        super().exec_module(module)


def _import_real(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> ModuleType:
    if level == 0 and name.partition(".")[0] == NAME:
        name = REAL_NAME + name[len(NAME) :]
    return builtins.__import__(name, globals, locals, fromlist, level)
