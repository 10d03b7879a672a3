"""The runtimes, in the order in which they run. Those that compile for long come last, where a row's limit may cut."""

import importlib
import importlib.util
from typing import NamedTuple

from benchmarks.gpu.job import Job
from benchmarks.gpu.measurement import Runner
from benchmarks.processes import NotRun

OURS = "onnx_gpu"


class Runtime(NamedTuple):
    package: str  # its loader is in `run_<package>.py`, imported only in the process that measures it
    loader: str
    limit_s: float

    def load(self, job: Job) -> Runner:
        if importlib.util.find_spec(self.package) is None:
            raise NotRun(f"{self.package} is not installed")
        runner: Runner = getattr(importlib.import_module(f"benchmarks.gpu.run_{self.package}"), self.loader)(job)
        return runner


RUNTIMES = {
    OURS: Runtime("onnx_gpu", "load", limit_s=240),
    "torch-eager": Runtime("torch", "load_eager", limit_s=90),
    "torch-graph": Runtime("torch", "load_graph", limit_s=90),
    "onnxruntime-cuda": Runtime("onnxruntime", "load_cuda", limit_s=90),
    "onnxruntime-graph": Runtime("onnxruntime", "load_graph", limit_s=90),
    "torch-compile": Runtime("torch", "load_compiled", limit_s=240),
    "onnxruntime-tensorrt": Runtime("onnxruntime", "load_tensorrt", limit_s=240),
}
