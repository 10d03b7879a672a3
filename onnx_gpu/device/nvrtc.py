"""Compiles CUDA C++ with NVRTC. Needs no driver, and releases the GIL while it works."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from onnx_gpu.device.cupy_import import import_cupy
from onnx_gpu.device.libraries import load_library
from onnx_gpu.errors import EPFail

_FIRST_WITH_CACHE = 12, 9


def _binding() -> Any:
    load_library("nvrtc")
    import_cupy()
    from cupy.cuda import nvrtc

    return nvrtc


def version() -> tuple[int, int]:
    major, minor = _binding().getVersion()
    return major, minor


def build_size() -> int:
    """The bytes in the library's file. Releases that only fix faults have one version, and this tells them apart."""
    try:
        return os.path.getsize(load_library("nvrtc")._name)
    except OSError:  # it was uninstalled under a running process
        return 0


def compile_cubin(source: str, options: Sequence[str]) -> bytes:
    # CuPy takes the cubin for a C string, and drops its last byte.
    return _compile(source, options, _binding().getCUBIN) + b"\0"


def compile_noting_spills(source: str, options: Sequence[str]) -> tuple[bytes, bool]:
    """The cubin, and whether it keeps any register in memory."""
    logs = []

    def read_both(program: int) -> bytes:
        logs.append(_binding().getProgramLog(program))
        return bytes(_binding().getCUBIN(program))

    return _compile(source, [*options, "--ptxas-options=--warn-on-spills"], read_both) + b"\0", "spill" in logs[0]


def compile_ptx(source: str, options: Sequence[str]) -> str:
    return _compile(source, options, _binding().getPTX).decode()


def report_resources(source: str, options: Sequence[str]) -> str:
    """What ptxas says of each kernel's registers, stack and spills."""
    verbose = [*options, "--ptxas-options=-v"]
    return _compile(source, verbose, lambda program: _binding().getProgramLog(program).encode()).decode()


def _compile(source: str, options: Sequence[str], read_result: Callable[[int], bytes]) -> bytes:
    nvrtc = _binding()
    if version() >= _FIRST_WITH_CACHE:  # on a hit in the driver's cache, ptxas would report no spills
        options = [*options, "--no-cache"]
    program = nvrtc.createProgram(source, "kernel.cu", (), ())
    try:
        nvrtc.compileProgram(program, tuple(options))
        return read_result(program)
    except nvrtc.NVRTCError as error:
        raise EPFail(f"NVRTC could not compile a kernel: {error}\n{nvrtc.getProgramLog(program)}") from error
    finally:
        nvrtc.destroyProgram(program)
