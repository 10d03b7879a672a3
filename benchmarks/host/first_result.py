"""Load and first result with a full cache, against onnxruntime's on the CPU. Each is timed in a new process.

`python -m benchmarks.host.first_result MODEL RUNTIME` is one such process.
"""

import gc
import importlib
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.host.measurements import Times
from benchmarks.host.stubs import StubbedDevice
from benchmarks.processes import Outcome, collect_outcome, deliver_outcome, keep_bytecode_for_children, python_module
from onnx_gpu import InferenceSession
from onnx_gpu.providers.cuda.planning import plan_keys
from tests.emulator import install
from tests.models.catalog import model_path, read_feeds
from tests.support import CPU, CUDA, node_model

_ROUNDS = 5
_LIMIT_S = 600
_FILLING, _OURS, _BASELINE = "filling", "onnx_gpu", "onnxruntime"


def first_result(model: str) -> Times:
    keep_bytecode_for_children()
    _in_new_process(model, _FILLING)
    rounds = [[_in_new_process(model, runtime) for runtime in (_OURS, _BASELINE)] for _ in range(_ROUNDS)]
    ours, against = map(min, zip(*rounds, strict=True))
    return Times(ours, against)


def _in_new_process(model: str, runtime: str) -> float:
    outcome = collect_outcome(python_module(__name__, model, runtime), _LIMIT_S)
    if "microseconds" not in outcome:
        raise RuntimeError(f"{runtime} {outcome['status']} on {model}: {outcome['detail']}")
    return float(outcome["microseconds"])


def _measure(model: str, runtime: str) -> Outcome:
    """The process's CPU time, without the imports."""
    open_session = _open_on_the_cpu() if runtime == _BASELINE else _open_on_cuda(is_stubbed=runtime == _OURS)
    path, feed = str(model_path(model)), read_feeds(model)[0]
    gc.collect()
    start = time.process_time_ns()
    session = open_session(path)
    session.run(None, feed)
    microseconds = (time.process_time_ns() - start) / 1000
    if runtime == _OURS and any(part.get("lowerings") for part in session.explain()["parts"]):
        raise RuntimeError("the cache lacked a plan")
    return {"status": "measured", "microseconds": microseconds}


def _open_on_the_cpu() -> Callable[[str], Any]:
    onnxruntime = importlib.import_module(_BASELINE)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # or the CPU time would count threads that only spin
    return lambda path: onnxruntime.InferenceSession(path, options, [CPU])


def _open_on_cuda(is_stubbed: bool) -> Callable[[str], Any]:
    """The run that fills the cache is computed, since a kernel's check at first use needs a true answer."""
    stubs = StubbedDevice()
    install(count_only=True)
    if is_stubbed:
        product, feed = node_model("MatMul", [np.ones((32, 32), np.float32)] * 2)  # for cuBLASLt's check at first use
        InferenceSession(product, providers=[CUDA]).run(None, feed)
        plan_keys.compiler_digest.cache_clear()  # which every new process works out
        stubs.take_over()
    return lambda path: InferenceSession(path, providers=[CUDA])


if __name__ == "__main__":
    deliver_outcome(lambda: _measure(*sys.argv[1:]))
