"""The modules that programs get for onnxruntime's: our names first, and the real package's for the rest."""

import enum
import functools
import importlib
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

_VERSION = "1.32.0"  # the release whose behaviour we follow, since programs compare it with onnxruntime's numbers
_CAPI_MODULES = "_pybind_state", "onnxruntime_inference_collection", "onnxruntime_pybind11_state"

# onnxruntime's tools that make a session in order to write a file with its optimiser. Ours would write another file.
_USERS_OF_THE_OPTIMISER = (
    "tools/convert_onnx_models_to_ort.py",
    "tools/onnx_model_utils.py",
    "transformers/onnx_utils.py",
    "transformers/optimizer.py",
)


def fill(
    package: ModuleType, onnx_gpu: ModuleType, real_folder: str | None, real_module: Callable[[str], ModuleType]
) -> None:
    """Make the empty `package` stand in for onnxruntime, which is in `real_folder` if it is installed."""
    names = _public_names(onnx_gpu)
    names |= {
        "get_build_info": lambda: f"onnx_gpu {onnx_gpu.__version__}, standing in for onnxruntime",
        "get_version_string": lambda: _VERSION,
    }
    tools = {os.path.join(real_folder, file) for file in _USERS_OF_THE_OPTIMISER} if real_folder else set()

    def look_up(name: str) -> Any:
        """Our names stay out of the module's dict, so that this is asked, and can see who asks."""
        if sys._getframe(1).f_code.co_filename in tools and not name.startswith("_"):
            real = real_module(package.__name__)
            return _taking_our_enums(real) if name == "SessionOptions" else getattr(real, name)
        return names[name] if name in names else _real_name(package.__name__, real_module, name)

    capi = _copy_of("capi", real_module)
    vars(capi).update({name: _copy_of(f"capi.{name}", real_module) for name in _CAPI_MODULES}, __path__=[])
    backend = sys.modules["onnxruntime.backend"] = importlib.import_module("onnx_gpu.backend")
    _add_backend_module("backend", OnnxRuntimeBackend=backend.Backend, **_public_names(backend))
    _add_backend_module("backend_rep", OnnxRuntimeBackendRep=backend.BackendRep)
    vars(package).update(__version__=_VERSION, package_name="onnxruntime-gpu", capi=capi, backend=backend)
    vars(package).update(__all__=list(names), __getattr__=look_up, __dir__=lambda: sorted({*vars(package), *names}))
    if real_folder:  # from these, programs find the C library and its headers
        package.__path__[:] = [real_folder]
        capi.__path__.append(os.path.join(real_folder, "capi"))
        for each in package, capi:
            each.__file__ = os.path.join(each.__path__[0], "__init__.py")
        assert package.__spec__ and package.__file__
        package.__spec__.loader = SourceFileLoader(package.__name__, package.__file__)  # for importlib.resources
    capi.__spec__ = ModuleSpec(capi.__name__, None, origin=capi.__file__)
    capi.__spec__.submodule_search_locations = list(capi.__path__)


def _public_names(module: ModuleType) -> dict[str, Any]:
    return {name: getattr(module, name) for name in module.__all__ if name != "__version__"}


def _add_backend_module(name: str, **members: Any) -> None:
    """onnxruntime's backend is a package, and ours is one module."""
    module = sys.modules[f"onnxruntime.backend.{name}"] = ModuleType(f"onnxruntime.backend.{name}")
    vars(module).update(members)
    setattr(sys.modules["onnxruntime.backend"], name, module)


def _copy_of(inner_name: str, real_module: Callable[[str], ModuleType]) -> ModuleType:
    ours, copy = importlib.import_module(f"onnx_gpu.{inner_name}"), ModuleType(f"onnxruntime.{inner_name}")
    vars(copy).update(vars(ours), __name__=copy.__name__)
    vars(copy)["__getattr__"] = functools.partial(_real_name, copy.__name__, real_module)
    sys.modules[copy.__name__] = copy
    return copy


def _real_name(module_name: str, real_module: Callable[[str], ModuleType], name: str) -> Any:
    lacking = AttributeError(f"onnx_gpu stands in for {module_name!r}, and has no {name!r}")
    if name.startswith("_"):  # debuggers and pickle ask every module for such names
        raise lacking
    try:
        return getattr(real_module(module_name), name)
    except (ImportError, AttributeError) as error:
        raise lacking from error


@functools.cache
def _taking_our_enums(real: ModuleType) -> type:
    """A program may pass a tool our `GraphOptimizationLevel`."""

    def set_option(options: object, name: str, value: Any) -> None:
        if isinstance(value, enum.IntEnum):
            value = getattr(getattr(real, type(value).__name__), value.name)
        real.SessionOptions.__setattr__(options, name, value)

    return type("SessionOptions", (real.SessionOptions,), {"__setattr__": set_option})
