"""onnxruntime's functions that concern the whole process."""

import logging

from onnx_gpu.execution.provider import BUILT_IN_PROVIDERS, CUDA
from onnx_gpu.session.provider_selection import get_available_providers

_LOG_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)


def get_device() -> str:
    """`"GPU"` where the CUDA provider works, and otherwise `"CPU"`."""
    return "GPU" if CUDA in get_available_providers() else "CPU"


def get_all_providers() -> list[str]:
    """Whether or not they work on this machine."""
    return list(BUILT_IN_PROVIDERS)


def set_default_logger_severity(severity: int) -> None:
    """Sets the level of the logger `onnx_gpu`: from 0 for everything to 4 for fatal errors alone."""
    if severity not in range(len(_LOG_LEVELS)):
        raise RuntimeError(f"the severity must be from 0 (verbose) to 4 (fatal), not {severity!r}")
    logging.getLogger("onnx_gpu").setLevel(_LOG_LEVELS[severity])


def set_default_logger_verbosity(verbosity: int) -> None:
    """Has no effect."""


def disable_telemetry_events() -> None:
    """Has no effect, since onnx_gpu sends nothing anywhere."""


def enable_telemetry_events() -> None:
    """Has no effect, since onnx_gpu sends nothing anywhere."""


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """Has no effect, since each library is found and loaded when it is first needed."""
