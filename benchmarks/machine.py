"""Describes the GPU and the software that a result comes from."""

import contextlib
import ctypes
import importlib.metadata
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

from benchmarks.processes import REPOSITORY, NotRun, Outcome, collect_outcome, deliver_outcome, python_module

FOUND = "found"
UNKNOWN = "unknown"

_LIMIT_S = 90
_PACKAGES = re.compile(r"cupy|numpy$|onnx|torch$|jax$|transformers$|triton$|tensorrt|nvidia.(cublas|cudnn|cuda.nvrtc)")


def describe_machine(emulate: bool) -> Outcome:
    """Its status is FOUND where there is a usable GPU. A process of its own asks, since a driver can hang."""
    return collect_outcome(python_module("benchmarks.machine", *["--emulate"] * emulate), _LIMIT_S)


def has_nvidia_driver() -> bool:
    """Whether or not it works. Either half of one counts: the kernel's module, or its library."""
    with contextlib.suppress(OSError):
        return bool(Path("/dev/nvidiactl").exists() or ctypes.CDLL("libcuda.so.1"))
    return False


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
        "driver": "none" if emulate else _ask("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"),
        "driver_cuda_version": driver.read_driver_version(),
        "processor": _processor(),
        "cores": len(os.sched_getaffinity(0)),
        "python": platform.python_version(),
        "onnx_gpu": __version__,
        "commit": _ask("git", f"--git-dir={REPOSITORY / '.git'}", "describe", "--always", "--dirty", "--exclude=*"),
        "packages": {name: installed[name] for name in sorted(installed) if _PACKAGES.match(name)},
    }


def _ask(*command: str) -> str:
    """The first line of its answer. A copy of the repository may have no history, and a container no nvidia-smi."""
    try:
        return subprocess.check_output(command, cwd=REPOSITORY, text=True, timeout=10).partition("\n")[0]
    except (OSError, subprocess.SubprocessError):
        return UNKNOWN


def _processor() -> str:
    """A small model's time is mostly the host's."""
    named = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return named[1] if named else platform.machine()


if __name__ == "__main__":
    deliver_outcome(lambda: _describe_here(emulate="--emulate" in sys.argv))
