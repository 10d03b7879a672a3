"""`TypeHelper` is onnx_gpu's, which needs no torch. The rest is onnxruntime's, and works on onnx_gpu's sessions."""

import functools
import importlib.util
import os
from typing import Any

import _onnx_gpu_import_hook

from onnx_gpu.transformers.io_binding_helper import TypeHelper

__all__ = ["TypeHelper"]


def __getattr__(name: str) -> Any:
    if name.startswith("_") or name not in _real_names():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _real_names()[name]


@functools.cache
def _real_names() -> dict[str, Any]:
    folder = _onnx_gpu_import_hook.real_folder()
    if folder is None:
        return {}
    spec = importlib.util.spec_from_file_location(
        __name__, os.path.join(folder, "transformers", "io_binding_helper.py")
    )
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return vars(module)
