"""Runs Triton's PTX on the emulator's C runtime, as it is or with a mistake planted."""

import shutil
import tempfile
from pathlib import Path

import numpy as np

from onnx_gpu.providers.cuda.launch import Region
from tests.emulator import cache, execution, toolchain
from tests.system.mma_check.wrong_layouts import plant


def is_right(case, ptx, shared_bytes):
    result = np.full(case.wanted.shape, np.nan, np.float32)
    regions = [Region(each.ctypes.data, each.nbytes, True, each is result) for each in (result, *case.inputs)]
    arguments = tuple(np.uint64(region.address).tobytes() for region in regions)
    call = execution.KernelCall(case.grid, (32 * case.request["warps"], 1, 1), shared_bytes, arguments)
    build = execution._Build(case.request["kernel"], ptx)
    if fault := build.run(call, regions, range(np.prod(case.grid)), ()):
        raise build.explain(fault, regions)
    return np.array_equal(result, case.wanted)


def failures(cases, kernels, edits):
    """The names of the cases that fail on an emulator with these edits. A process can load only one emulator."""
    with tempfile.TemporaryDirectory() as folder:
        native = shutil.copytree(toolchain._NATIVE, Path(folder) / "native")
        (native / "warp.c").write_text(plant((native / "warp.c").read_text(), edits))
        toolchain._NATIVE, cache.folder = native, lambda: Path(folder)
        return {case.name for case, kernel in zip(cases, kernels, strict=True) if not is_right(case, *kernel)}
