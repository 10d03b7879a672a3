"""One runtime on one row, as a process: `python -m benchmarks.cpu.worker RUNTIME ROW THREADS EXPECTED SECONDS`.

THREADS is `intra_op_num_threads`, so 0 is the runtime's default. Times are by the clock, so the machine must be idle.
"""

import argparse
import importlib
import resource
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.processes import NotRun, Outcome, deliver_outcome
from tests.models.catalog import MODELS, Aligned, Close, model_path, read_feeds

OURS, BASELINE = "onnx_gpu", "onnxruntime"
MEASURED = "measured"

_UNNEEDED_MODULES = ("scipy", "cupy", "onnx_gpu.providers.cuda")
_STEP = "-step"  # after the name of a decoder, whose second feed is one token
_WARM_UP_RUNS, _MIN_RUNS = 2, 5


def measure(runtime_name: str, row: str, threads: int, expected: Path, seconds: float) -> Outcome:
    """The baseline writes its outputs to `expected`. Ours must match them, or its runs are not timed."""
    model = row.removesuffix(_STEP)
    try:
        path, feeds = model_path(model), read_feeds(model)[:: -1 if row.endswith(_STEP) else 1]
        started = time.perf_counter()
        runtime = importlib.import_module(runtime_name)
    except (FileNotFoundError, ModuleNotFoundError) as error:
        raise NotRun(str(error)) from error
    imported, peak_before = time.perf_counter(), _peak_bytes()

    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    session = runtime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    outputs = session.run(None, feeds[0])
    loaded = time.perf_counter()
    session.run(None, feeds[0])  # since a runtime may put work off until it sees a second run
    growth = _peak_bytes() - peak_before
    unneeded = [name for name in _UNNEEDED_MODULES if name in sys.modules]

    outputs += [output for feed in feeds[1:] for output in session.run(None, feed)]
    if runtime_name == BASELINE:
        np.savez(expected, *outputs)
    else:
        check_outputs(outputs, expected, MODELS[model])
    return {
        "status": MEASURED,
        "import_ms": (imported - started) * 1e3,
        "first_result_ms": (loaded - imported) * 1e3,
        "growth_mb": growth / 1e6,
        "weights_mb": sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*")) / 1e6,
        "unneeded_modules": unneeded,
        "run_ms": _median_seconds(lambda: session.run(None, feeds[0]), seconds) * 1e3,
    }


def check_outputs(outputs: Sequence[NDArray[Any]], expected: Path, limit: Close | Aligned) -> None:
    with np.load(expected) as wanted:
        for position, (got, want) in enumerate(zip(outputs, wanted.values(), strict=True)):
            if (got.dtype, got.shape) != (want.dtype, want.shape) or not limit.admits(got, want):
                raise ValueError(f"output {position} is not within {limit} of {BASELINE}'s")


def _median_seconds(run: Callable[[], object], budget_s: float) -> float:
    for _ in range(_WARM_UP_RUNS):
        run()
    times: list[float] = []
    deadline = time.perf_counter() + budget_s
    while (started := time.perf_counter()) < deadline or len(times) < _MIN_RUNS:
        run()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def _peak_bytes() -> int:
    """Resident memory, which includes the pages of mapped files."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("runtime", choices=[OURS, BASELINE])
    parser.add_argument("row")
    parser.add_argument("threads", type=int)
    parser.add_argument("expected", type=Path)
    parser.add_argument("seconds", type=float)
    given = parser.parse_args()
    deliver_outcome(lambda: measure(given.runtime, given.row, given.threads, given.expected, given.seconds))
