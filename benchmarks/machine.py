"""Describes the GPU and the software that a result comes from."""

import importlib.metadata
import os
import platform
import re
import sys

from benchmarks.processes import NotRun, Outcome, collect_outcome, deliver_outcome, python_module

FOUND = "found"

_LIMIT_S = 45
_PACKAGES = re.compile(r"cupy|numpy$|onnx|torch$|transformers$|triton$|tensorrt|nvidia.(cublas|cudnn|cuda.nvrtc)")


def describe_machine(emulate: bool) -> Outcome:
    """Its status is FOUND where there is a usable GPU. A process of its own asks, since a driver can hang."""
    return collect_outcome(python_module("benchmarks.machine", *["--emulate"] * emulate), _LIMIT_S)


def install_emulator() -> None:
    import tests.emulator

    tests.emulator.install()


def _describe_here(emulate: bool) -> Outcome:
    from onnx_gpu import __version__
    from onnx_gpu.device import driver
    from onnx_gpu.device.device import get_device, why_cuda_is_unusable

    if emulate:
        install_emulator()
    if reason := why_cuda_is_unusable():
        raise NotRun(reason)
    properties = get_device().properties
    installed = {(each.name or "").lower(): each.version for each in importlib.metadata.distributions()}
    return {
        "status": FOUND,
        "gpu": properties.name,
        "architecture": properties.architecture,
        "driver_cuda_version": driver.read_driver_version(),
        "cores": len(os.sched_getaffinity(0)),
        "python": platform.python_version(),
        "onnx_gpu": __version__,
        "packages": {name: installed[name] for name in sorted(installed) if _PACKAGES.match(name)},
    }


if __name__ == "__main__":
    deliver_outcome(lambda: _describe_here(emulate="--emulate" in sys.argv))
