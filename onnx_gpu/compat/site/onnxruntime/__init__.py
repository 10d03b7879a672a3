"""onnx_gpu under onnxruntime's name. It is on the path only after `onnx_gpu.compat.install()` or `onnx-gpu exec`."""

import importlib.util
import sys
import warnings
from pathlib import Path

import _onnx_gpu_import_hook as _hook


def _import_onnx_gpu() -> None:
    """A child process may be another Python, or start in another folder than the checkout that its parent ran from."""
    if "onnx_gpu" not in sys.modules and importlib.util.find_spec("onnx_gpu") is None:
        _run("onnx_gpu", Path(__file__).parents[3])
    importlib.import_module("onnx_gpu")


def _run(name: str, folder: Path) -> None:
    spec = importlib.util.spec_from_file_location(name, folder / "__init__.py")
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise


try:
    _import_onnx_gpu()
except (ImportError, SyntaxError) as _error:
    _problem, _folder = f"onnx_gpu cannot be imported in {sys.prefix} ({_error})", _hook.real_folder()
    if _folder is None:
        raise ImportError(f"{_problem}; it stands in for onnxruntime here, so install it there") from _error
    warnings.warn(f"{_problem}, so this process uses onnxruntime itself", RuntimeWarning, stacklevel=2)
    _hook.uninstall()
    _run(__name__, Path(_folder))
else:
    from onnx_gpu.compat._stand_in import fill

    _hook.install()
    fill(sys.modules[__name__], sys.modules["onnx_gpu"], _hook.real_folder(), _hook.real_module)
