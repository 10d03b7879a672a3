"""PyTorch, with the settings that its tuning guide gives for inference."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from benchmarks.gpu.job import Job
from benchmarks.gpu.measurement import Runner
from benchmarks.gpu.torch_models import build_module
from benchmarks.processes import NotRun

_RUNS_BEFORE_CAPTURE = 3


def load_eager(job: Job) -> Runner:
    module, inputs = _prepare(job)
    return _runner(job, lambda: module(*inputs))


def load_graph(job: Job) -> Runner:
    """Only the replay is timed: the inputs already lie in the buffers that were captured."""
    if job.emulate:
        raise NotRun("PyTorch's CUDA graphs need a real GPU")
    module, inputs = _prepare(job)
    # Libraries choose algorithms and allocate at first use. That must come before capture, off the default stream.
    side_stream = torch.cuda.Stream()
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        for _ in range(_RUNS_BEFORE_CAPTURE):
            module(*inputs)
    torch.cuda.current_stream().wait_stream(side_stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = module(*inputs)

    # The graph holds addresses, not tensors, so without this the weights would be freed under it.
    def replay(_keep_alive: object = (module, inputs)) -> Any:
        graph.replay()
        return outputs

    return _runner(job, replay)


def load_compiled(job: Job) -> Runner:
    """Inductor's kernels under CUDA graphs. Beside the emulator, the model is only traced."""
    module, inputs = _prepare(job)
    how = {"backend": "aot_eager"} if job.emulate else {"mode": "reduce-overhead"}
    compiled = torch.compile(module, dynamic=False, **how)

    def call() -> Any:
        torch.compiler.cudagraph_mark_step_begin()  # the previous outputs may be overwritten
        return compiled(*inputs)

    return _runner(job, call)


def _prepare(job: Job) -> tuple[Any, list[Any]]:
    if not job.emulate and not torch.cuda.is_available():
        raise NotRun(f"PyTorch {torch.__version__} sees no GPU")
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = job.row.precision.allow_tf32
    feed = job.export.read_feed()
    module = build_module(job.row, job.small, tuple(feed)).to(job.baseline_device, memory_format=torch.channels_last)
    return module, [torch.from_numpy(array).to(job.baseline_device) for array in feed.values()]


def _runner(job: Job, call: Callable[[], Sequence[Any]]) -> Runner:
    wait = torch.cpu.synchronize if job.emulate else torch.cuda.current_stream().synchronize
    outputs: list[Any] = []

    def run_and_wait() -> None:
        outputs[:] = call()
        wait()

    return Runner(run_and_wait, lambda: [output.cpu().numpy() for output in outputs])
