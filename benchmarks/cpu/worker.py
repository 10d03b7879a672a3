"""One runtime on one model, as a process: `python -m benchmarks.cpu.worker RUNTIME MODEL EXPECTED SECONDS`.

Times are the process's CPU time. Other work on the machine disturbs that less than it does the clock, and a runtime
that used more than its one thread would be charged for them all.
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
from tests.models.catalog import MODELS, model_path, read_feeds

OURS, BASELINE = "onnx_gpu", "onnxruntime"
MEASURED = "measured"

_UNNEEDED_MODULES = ("scipy", "cupy", "onnx_gpu.providers.cuda")
_WARM_UP_RUNS, _MIN_RUNS = 2, 5


def measure(runtime_name: str, model: str, expected: Path, seconds: float) -> Outcome:
    """The baseline writes its outputs to `expected`. Ours must match them, or its runs are not timed."""
    try:
        path, feeds = model_path(model), read_feeds(model)
        started = time.process_time()
        runtime = importlib.import_module(runtime_name)
    except (FileNotFoundError, ModuleNotFoundError) as error:
        raise NotRun(str(error)) from error
    imported, peak_before = time.process_time(), _peak_bytes()

    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    session = runtime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    outputs = session.run(None, feeds[0])
    loaded = time.process_time()
    session.run(None, feeds[0])  # apart, since a runtime may put work off until it sees a second run
    repeated, growth = time.process_time(), _peak_bytes() - peak_before
    unneeded = [name for name in _UNNEEDED_MODULES if name in sys.modules]

    outputs += [output for feed in feeds[1:] for output in session.run(None, feed)]
    if runtime_name == BASELINE:
        np.savez(expected, *outputs)
    else:
        check_outputs(outputs, expected, MODELS[model].tolerance)
    return {
        "status": MEASURED,
        "import_ms": (imported - started) * 1e3,
        "first_result_ms": (loaded - imported) * 1e3,
        "second_result_ms": (repeated - imported) * 1e3,
        "growth_mb": growth / 1e6,
        "weights_mb": sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*")) / 1e6,
        "unneeded_modules": unneeded,
        "run_ms": _median_seconds(lambda: session.run(None, feeds[0]), seconds) * 1e3,
    }


def check_outputs(outputs: Sequence[NDArray[Any]], expected: Path, tolerance: float) -> None:
    with np.load(expected) as wanted:
        for position, (got, want) in enumerate(zip(outputs, wanted.values(), strict=True)):
            if (got.dtype, got.shape) != (want.dtype, want.shape) or not np.allclose(got, want, tolerance, tolerance):
                raise ValueError(f"output {position} is not within {tolerance} of {BASELINE}'s")


def _median_seconds(run: Callable[[], object], budget_s: float) -> float:
    for _ in range(_WARM_UP_RUNS):
        run()
    times: list[float] = []
    deadline = time.process_time() + budget_s
    while (started := time.process_time()) < deadline or len(times) < _MIN_RUNS:
        run()
        times.append(time.process_time() - started)
    return statistics.median(times)


def _peak_bytes() -> int:
    """Resident memory, which includes the pages of mapped files."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("runtime", choices=[OURS, BASELINE])
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("expected", type=Path)
    parser.add_argument("seconds", type=float)
    arguments = parser.parse_args()
    deliver_outcome(lambda: measure(arguments.runtime, arguments.model, arguments.expected, arguments.seconds))
