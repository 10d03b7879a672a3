"""The time from `import onnx_gpu` to the first outputs on the host, in a process that has done nothing else."""

import os
import shutil
import time
from pathlib import Path

from benchmarks.gpu.job import Job
from benchmarks.gpu.measurement import AGREES, compare
from benchmarks.processes import NotRun, Outcome

_FILLED = "filled"  # marks a cache that a whole first run has written


def with_empty_cache(job: Job) -> Outcome:
    cache = _cache_of(job)
    shutil.rmtree(cache, ignore_errors=True)
    cache.mkdir()
    outcome = _time_first_result(job, cache)
    (cache / _FILLED).touch()
    return outcome


def with_full_cache(job: Job) -> Outcome:
    cache = _cache_of(job)
    if not (cache / _FILLED).exists():
        raise NotRun("no run has filled the cache")
    return _time_first_result(job, cache)


def _cache_of(job: Job) -> Path:
    return job.export.folder / "kernel-cache"


def _time_first_result(job: Job, cache: Path) -> Outcome:
    # NVRTC keeps what it compiles in the driver's cache too, where earlier rows would have left these kernels.
    os.environ.update(ONNX_GPU_CACHE_DIR=str(cache), CUDA_CACHE_PATH=str(cache / "driver"))
    feed, cached = job.export.read_feed(0), _count_kernels(cache)

    start = time.perf_counter()
    from benchmarks.gpu.run_onnx_gpu import open_session

    imported = time.perf_counter()
    session = open_session(job)
    opened = time.perf_counter()
    outputs = session.run(None, feed)
    end = time.perf_counter()

    outcome = compare(outputs, job.export.read_expected(0), job.tolerance)
    if outcome["status"] != AGREES:
        return outcome
    compiled = _count_kernels(cache) - cached
    return outcome | {
        "first_result_s": end - start,
        "import_s": imported - start,
        "session_s": opened - imported,
        "run_s": end - opened,
        "compiled_kernels": compiled,
        "detail": f"{compiled} kernels compiled",
    }


def _count_kernels(cache: Path) -> int:
    return len(list(cache.rglob("*.cubin")))
