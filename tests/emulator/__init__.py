"""An emulated GPU, which stands in for the NVIDIA driver. See docs/emulator.md."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from tests.emulator.faults import EmulatorFault, UnsupportedPtx

if TYPE_CHECKING:
    from tests.emulator.gpu import EmulatedGpu

__all__ = ["EmulatorFault", "UnsupportedPtx", "install", "installed"]

_gpu: EmulatedGpu | None = None
_installing = threading.Lock()


def install(
    count_only: bool = False,
    *,
    architecture: int | None = None,
    device_count: int | None = None,
    eager: bool | None = None,
) -> EmulatedGpu:
    """Make the emulator this process's GPU: by default one H100. With `count_only`, kernels and libraries do nothing.

    Work runs only when something waits for it, or with `eager`, as soon as it is queued.
    A later call returns the same object, with `count_only` as asked and whatever is left out as it was.
    """
    global _gpu
    with _installing:
        if _gpu is None:
            _gpu = _take_over(architecture or 90)
        if architecture not in (None, _gpu.architecture):
            # The product has read the card's properties and loaded kernels for it.
            raise ValueError(f"this process already emulates sm_{_gpu.architecture}; sm_{architecture} needs its own")
        with _gpu.lock:
            _gpu.count_only = count_only
            if device_count is not None:
                _gpu.device_count = device_count
            if eager is not None:
                _gpu.eager = eager
        return _gpu


def installed() -> EmulatedGpu | None:
    return _gpu


def _take_over(architecture: int) -> EmulatedGpu:
    # Imported here because they import CuPy, which takes a second and which CPU tests do without.
    from onnx_gpu.providers.cuda import launch
    from tests.emulator import cache, compilations, contexts, cuda_runtime, hooks, libraries, modules, nvml
    from tests.emulator.gpu import EmulatedGpu

    gpu = EmulatedGpu(architecture, device_count=1)
    cuda_runtime.replace_runtime(gpu)
    contexts.replace_library(gpu)
    modules.replace_modules(gpu)
    compilations.remember_compilations(gpu)
    launch.observers.append(hooks.LaunchChecker(gpu))
    hooks.watch_arenas(gpu)
    libraries.install(gpu)
    libraries.fail_with(gpu)
    nvml.replace_library(gpu)
    cache.keep_no_plans(only_in=cache.TEST_CACHE)  # here, so that it holds in the processes that tests start too
    return gpu
