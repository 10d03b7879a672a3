"""Turns kernel source into loaded kernels, through a cache of cubins on disk."""

import hashlib
import json
import os
import re
import tempfile
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnx_gpu._version import __version__
from onnx_gpu.device import driver, nvrtc
from onnx_gpu.device.device import Device


@dataclass(frozen=True)
class KernelSource:
    name: str
    text: str
    shared_bytes: int = 0  # of dynamic shared memory


def cache_folder() -> Path:
    if chosen := os.environ.get("ONNX_GPU_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).absolute() / "onnx_gpu"


def compile_options(architecture: int) -> tuple[str, ...]:
    # NVRTC's defaults are the exact ones: no fast math, no flushed denormals, true division and square roots.
    return f"--gpu-architecture=sm_{architecture}", "--std=c++17"


_loaded: dict[tuple[int, KernelSource], Any] = {}
_loading = threading.Lock()


def load_kernels(sources: Iterable[KernelSource], device: Device) -> dict[KernelSource, Any]:
    """Compile whatever is not cached, in parallel, and load it on `device`."""
    wanted = dict.fromkeys(sources)
    missing = [source for source in wanted if (device.id, source) not in _loaded]
    if missing:
        options = compile_options(device.properties.architecture)
        with ThreadPoolExecutor(min(len(missing), len(os.sched_getaffinity(0)))) as pool:
            cubins = list(pool.map(lambda source: _build(source, options), missing))
        with _loading, device.current():
            for source, cubin in zip(missing, cubins, strict=True):
                if (device.id, source) not in _loaded:
                    _loaded[device.id, source] = driver.load_kernel(cubin, source.name, source.shared_bytes)
    return {source: _loaded[device.id, source] for source in wanted}


def with_all_registers(text: str) -> str:
    """Tells ptxas that one block on each multiprocessor is enough."""
    return re.sub(r"__launch_bounds__\((\d+)\)", r"__launch_bounds__(\1, 1)", text)


def compile_kernel(text: str, options: tuple[str, ...]) -> tuple[str, bytes]:
    """The cubin, and the text that it came from. ptxas may spill only to fit more blocks, and is then told not to."""
    cubin, spills = nvrtc.compile_noting_spills(text, options)
    if spills and (roomier := with_all_registers(text)) != text:
        return roomier, nvrtc.compile_cubin(roomier, options)
    return text, cubin


def _build(source: KernelSource, options: tuple[str, ...]) -> Path | bytes:
    """The cubin's file, or its bytes where the cache cannot be written."""
    recipe = {"onnx_gpu": __version__, "nvrtc": nvrtc.version(), "options": options}
    key = hashlib.sha256(json.dumps([recipe, source.text]).encode()).hexdigest()[:32]
    path = cache_folder() / "kernels" / f"{key}.cubin"
    if _is_intact(path):
        return path
    text, cubin = compile_kernel(source.text, options)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _write_atomically(path.with_suffix(".cu"), text.encode())
        _write_atomically(path, cubin)
        _write_atomically(path.with_suffix(".json"), json.dumps(recipe | {"sha256": _digest(cubin)}).encode())
    except OSError:
        return cubin
    return path


def _is_intact(path: Path) -> bool:
    try:
        return bool(json.loads(path.with_suffix(".json").read_bytes())["sha256"] == _digest(path.read_bytes()))
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _digest(cubin: bytes) -> str:
    return hashlib.sha256(cubin).hexdigest()


def _write_atomically(path: Path, content: bytes) -> None:
    handle, scratch = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(content)
        os.replace(scratch, path)
    finally:
        Path(scratch).unlink(missing_ok=True)
