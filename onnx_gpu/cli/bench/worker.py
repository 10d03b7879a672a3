"""Measures one runtime in a fresh process.

It is run as a file and imports only the standard library, so that a runtime is charged for its own imports alone. It
reads a pickled job from standard input, and writes lines of JSON: progress, and then one result or error.
"""

import importlib
import json
import os
import pickle
import re
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_SECONDS_BETWEEN_REPORTS = 0.25
_MIN_RUNS = 5

Send = Callable[..., None]


def measure(job: dict[str, Any], send: Send) -> dict[str, Any]:
    send(doing="loading")
    start = time.perf_counter()
    runtime = importlib.import_module(job["runtime"])
    imported = time.perf_counter()
    session = _open_session(runtime, job)
    loaded = time.perf_counter()
    send(doing="first run")
    session.run(None, job["feed"])
    answered = time.perf_counter()
    send(doing="warming up")
    for _ in range(job["warmup"]):
        session.run(None, job["feed"])
    latencies, seconds = _time_runs(lambda: session.run(None, job["feed"]), job, send)
    # Each runtime may fall back by itself, so the session is asked, and only after the runs.
    provider = session.get_providers()[0]
    is_ours_on_gpu = job["runtime"] == "onnx_gpu" and provider == _CUDA
    device_id = int(job["options"].get("device_id", 0))
    return {
        "session": session,  # alive until the parent has read the GPU's memory
        "version": runtime.__version__,
        "provider": provider,
        "import_s": imported - start,
        "load_s": loaded - imported,
        "first_run_s": answered - loaded,
        "latencies_s": latencies,
        "seconds": seconds,
        "host_peak_bytes": _peak_resident_bytes(),
        "arena_peak_bytes": runtime.get_arena(device_id).stats().peak_in_use_bytes if is_ours_on_gpu else None,
    }


def _open_session(runtime: Any, job: dict[str, Any]) -> Any:
    is_peer = job["runtime"] != "onnx_gpu"
    if job["provider"] == _CPU or (is_peer and _CUDA not in runtime.get_available_providers()):
        return runtime.InferenceSession(job["model"], providers=[_CPU])
    if is_peer and hasattr(runtime, "preload_dlls"):
        runtime.preload_dlls()  # it does not otherwise look in NVIDIA's wheels
    return runtime.InferenceSession(job["model"], providers=[(_CUDA, job["options"])])


def _time_runs(run: Callable[[], object], job: dict[str, Any], send: Send) -> tuple[list[float], float]:
    """The latency of each run, and the time that they took together."""
    runs, callers, start = job["runs"], job["concurrency"], time.perf_counter()

    def call_repeatedly(caller: int) -> list[float]:
        latencies: list[float] = []
        own_runs, reported = runs and len(range(caller, runs, callers)), start
        while True:
            before = time.perf_counter()
            if runs is None:
                share = min((before - start) / job["seconds"], len(latencies) / _MIN_RUNS)
            else:
                share = len(latencies) / own_runs if own_runs else 1
            if share >= 1:
                return latencies
            run()
            after = time.perf_counter()
            latencies.append(after - before)
            if caller == 0 and after - reported > _SECONDS_BETWEEN_REPORTS:
                send(doing="timing", share=share)
                reported = after

    with ThreadPoolExecutor(callers) as pool:
        others = [pool.submit(call_repeatedly, caller) for caller in range(1, callers)]
        latencies = call_repeatedly(0) + [each for other in others for each in other.result()]
    return latencies, time.perf_counter() - start


def _peak_resident_bytes() -> int | None:
    """Not `ru_maxrss`, which starts at that of the parent."""
    status = Path("/proc/self/status")
    found = re.search(r"VmHWM:\s*([0-9]+) kB", status.read_text()) if status.exists() else None
    return int(found[1]) << 10 if found else None


def main() -> None:
    channel = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a runtime prints stays out of the channel

    def send(**message: object) -> None:
        print(json.dumps(message), file=channel, flush=True)

    sys.path[:] = pickle.load(sys.stdin.buffer)
    try:
        result = measure(pickle.load(sys.stdin.buffer), send)
    except Exception as error:
        send(error=str(getattr(error, "reason", error)).strip() or type(error).__name__)
    else:
        send(result={key: value for key, value in result.items() if key != "session"})
        sys.stdin.read()


if __name__ == "__main__":
    main()
