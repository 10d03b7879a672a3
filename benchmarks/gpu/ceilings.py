"""The two limits of the roofline, as measured: `python -m benchmarks.gpu.ceilings copy`, or `gemm`."""

import importlib.util
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.gpu.measurement import FULL_EFFORT, REHEARSAL, Effort, without_times
from benchmarks.machine import install_emulator
from benchmarks.processes import NotRun, Outcome, deliver_outcome

COPY, GEMM = "copy", "gemm"
RAN = "ran"


def _measure_copy(emulate: bool, effort: Effort) -> Outcome:
    from benchmarks.gpu.device_timing import time_copy
    from onnx_gpu import DeviceTensor

    if emulate:
        install_emulator()
    noise = np.random.default_rng(0).integers(0, 256, 1 << 20, np.uint8)
    source = DeviceTensor.from_numpy(np.tile(noise, 1 if emulate else 1024))
    milliseconds = time_copy(DeviceTensor.empty(source.shape, source.dtype), source, effort)
    read_and_written = 2 * source.nbytes
    return {"status": RAN, "bytes": source.nbytes, "bytes_per_s": read_and_written / (milliseconds / 1000)}


def _measure_gemm(emulate: bool, effort: Effort) -> Outcome:
    """By PyTorch, so that a poor choice of algorithm in onnx_gpu cannot lower its own ceiling."""
    if importlib.util.find_spec("torch") is None:
        raise NotRun("torch is not installed")
    import torch

    torch.backends.cuda.matmul.allow_tf32 = True
    size, device, wait = (64, "cpu", torch.cpu.synchronize) if emulate else (8192, "cuda", torch.cuda.synchronize)
    outcome: Outcome = {"status": RAN, "size": size}
    for arithmetic, dtype in ("fp16", torch.float16), ("tf32", torch.float32):
        left, right = torch.randn(2, size, size, dtype=dtype, device=device)  # zeros would run faster
        _, *samples = (_time_products(left, right, wait, effort) for _ in range(1 + effort.device_samples))
        outcome[f"{arithmetic}_flops_per_s"] = 2 * size**3 / statistics.median(samples)
    return outcome


def _time_products(left: Any, right: Any, wait: Callable[[], None], effort: Effort) -> float:
    """Seconds for each. The host's clock will do, since they are queued together and each is long."""
    start = time.perf_counter()
    for _ in range(effort.fewest_calls):
        left.mm(right)
    wait()
    return (time.perf_counter() - start) / effort.fewest_calls


def _measure(ceiling: str, emulate: bool) -> Outcome:
    measure = {COPY: _measure_copy, GEMM: _measure_gemm}[ceiling]
    outcome: Outcome = without_times(measure(True, REHEARSAL)) if emulate else measure(False, FULL_EFFORT)
    return outcome


if __name__ == "__main__":
    deliver_outcome(lambda: _measure(sys.argv[1], emulate="--emulate" in sys.argv))
