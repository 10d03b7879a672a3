"""Python imports this as it starts, under `onnx-gpu exec`. It then runs the `sitecustomize` that this one hides."""

import importlib.util
import sys

import _onnx_gpu_import_hook

_onnx_gpu_import_hook.install()

_hidden = _onnx_gpu_import_hook.spec_beyond_site(__name__)
if _hidden and _hidden.loader:
    sys.modules[__name__] = importlib.util.module_from_spec(_hidden)
    _hidden.loader.exec_module(sys.modules[__name__])
