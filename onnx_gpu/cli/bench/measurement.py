"""Starts a worker, and turns what it timed into one runtime's figures."""

import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnx_gpu.device.inventory import devices
from onnx_gpu.errors import Fail
from onnx_gpu.execution.provider import CUDA
from onnx_gpu.tools import terminal

_WORKER = Path(__file__).with_name("worker.py")
_LINES_KEPT = 12


@dataclass(frozen=True)
class Job:
    runtime: str  # the module to import
    provider: str
    options: Mapping[str, str]
    model: str
    feed: Mapping[str, Any]
    warmup: int
    runs: int | None
    seconds: float
    concurrency: int


@dataclass
class Measurement:
    runtime: str
    version: str
    provider: str  # the one that it really used
    runs: int
    latency_ms: dict[str, float]
    runs_per_s: float
    first_result_s: dict[str, float]
    memory: dict[str, int | None]
    messages: list[str]  # the end of what it printed, such as a warning of nodes on the CPU


def measure(job: Job, variables: Mapping[str, str], show: terminal.ShowProgress) -> Measurement:
    show(f"{job.runtime}: starting", None)
    free_before = _free_gpu_bytes(job)
    with (
        tempfile.TemporaryFile() as printed,
        subprocess.Popen(
            [sys.executable, "-P", _WORKER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=printed,
            env={**os.environ, **variables},
        ) as worker,
    ):
        try:
            outcome = _converse(worker, job, show)
            free_after = _free_gpu_bytes(job)
        except BaseException:
            worker.kill()
            raise
        worker.communicate()
        printed.seek(0)
        messages = printed.read().decode(errors="replace").splitlines()[-_LINES_KEPT:]
    if "error" in outcome:
        raise Fail(outcome["error"])
    if "result" not in outcome:
        code = worker.returncode
        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        raise Fail("\n".join([f"the process that measures {job.runtime} ended early: {cause}", *messages]))
    result = outcome["result"]
    has_gpu_memory = result["provider"] == CUDA and free_before is not None and free_after is not None
    gpu_bytes = max((free_before or 0) - (free_after or 0), 0) if has_gpu_memory else None
    return _figures(job.runtime, result, gpu_bytes, messages)


def _converse(worker: subprocess.Popen[bytes], job: Job, show: terminal.ShowProgress) -> dict[str, Any]:
    assert worker.stdin is not None and worker.stdout is not None
    with contextlib.suppress(BrokenPipeError):  # it has died, which its silence shows
        worker.stdin.write(pickle.dumps(sys.path) + pickle.dumps(vars(job)))
        worker.stdin.flush()
    for line in worker.stdout:
        if not line.startswith(b'{"'):  # printed as Python started, before the worker could divert it
            continue
        message: dict[str, Any] = json.loads(line)
        if "doing" not in message:
            return message
        show(f"{job.runtime}: {message['doing']}", message.get("share"))
    return {}


def _free_gpu_bytes(job: Job) -> int | None:
    """Of the whole GPU: NVML's figures for each process go by ids that mean nothing inside a container."""
    found = devices() if job.provider == CUDA else []
    device_id = int(job.options.get("device_id", 0))
    return next((each.free_memory_bytes for each in found if each.device_id == device_id), None)


def _figures(runtime: str, result: Mapping[str, Any], gpu_bytes: int | None, messages: list[str]) -> Measurement:
    latencies = 1000 * np.array(result["latencies_s"])
    percentiles = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
    stages = {stage: result[f"{stage}_s"] for stage in ("import", "load", "first_run")}
    return Measurement(
        runtime,
        result["version"],
        result["provider"],
        runs=len(latencies),
        latency_ms={name: float(np.percentile(latencies, at)) for name, at in percentiles.items()}
        | {"mean": float(latencies.mean())},
        runs_per_s=len(latencies) / result["seconds"],
        first_result_s=stages | {"total": sum(stages.values())},
        memory={
            "host_peak_bytes": result["host_peak_bytes"],
            "gpu_bytes": gpu_bytes,
            "arena_peak_bytes": result["arena_peak_bytes"],
        },
        messages=messages,
    )
