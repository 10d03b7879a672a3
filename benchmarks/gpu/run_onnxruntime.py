"""onnxruntime's CUDA and TensorRT providers, with inputs and outputs bound to device memory."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime

from benchmarks.gpu.job import Job, Tensors
from benchmarks.gpu.measurement import Runner
from benchmarks.gpu.rows import Lengths
from benchmarks.processes import NotRun, Outcome

_CPU, _CUDA, _TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"


def measure_cuda(job: Job) -> Outcome:
    return _measure(job, {_CPU: {}} if job.emulate else {_CUDA: _cuda_options(job)})


def measure_graph(job: Job) -> Outcome:
    """Apart from `measure_cuda`, because onnxruntime refuses to capture a model that it partly runs on the CPU."""
    return _measure(job, {_CUDA: _cuda_options(job) | {"enable_cuda_graph": "1"}})


def measure_tensorrt(job: Job) -> Outcome:
    options = {"trt_fp16_enable": job.row.precision.dtype == "float16", "trt_cuda_graph_enable": True}
    return _measure(job, {_TENSORRT: options, _CUDA: _cuda_options(job)})


def _cuda_options(job: Job) -> dict[str, Any]:
    """Tensor cores convolve channels-last, and by default it would transpose around each convolution."""
    return {"use_tf32": str(int(job.row.precision.allow_tf32)), "prefer_nhwc": "1"}


def _measure(job: Job, providers: dict[str, dict[str, Any]]) -> Outcome:
    session = _open_session(job, providers)
    tensors = Tensors(job, lambda array: onnxruntime.OrtValue.ortvalue_from_numpy(array, job.baseline_device, 0))
    bind = _bind_once if job.row.lengths is Lengths.FIXED else _bind_for_each_call
    runner = Runner(bind(job, session, tensors), lambda: [np.array(each.numpy()) for each in tensors.checked_outputs])
    return job.measure(runner)


def _open_session(job: Job, providers: dict[str, dict[str, Any]]) -> Any:
    wanted = next(iter(providers))
    if wanted not in onnxruntime.get_available_providers():
        raise NotRun(f"this onnxruntime has no {wanted}")
    if wanted != _CPU:
        onnxruntime.preload_dlls()  # it does not otherwise look in NVIDIA's wheels
    session = onnxruntime.InferenceSession(str(job.export.model), providers=list(providers.items()))
    # It falls back with no more than a log line, and the time would then stand under the wrong name.
    if session.get_providers()[0] != wanted:
        raise NotRun(f"onnxruntime could not start its {wanted}")
    session.disable_fallback()
    return session


def _bind_once(job: Job, session: Any, tensors: Tensors[Any]) -> Callable[[int], None]:
    binding = _with_inputs(session, tensors.feed(0))
    dtype = np.dtype(job.row.precision.dtype).type
    outputs = {
        name: onnxruntime.OrtValue.ortvalue_from_shape_and_type(array.shape, dtype, job.baseline_device, 0)
        for name, array in job.export.read_expected(0).items()
    }
    for name, value in outputs.items():
        binding.bind_ortvalue_output(name, value)
    binding.synchronize_inputs()
    tensors.outputs = list(outputs.values())

    def run_and_wait(call: int) -> None:
        session.run_with_iobinding(binding)  # waits for its stream before it returns

    return run_and_wait


def _bind_for_each_call(job: Job, session: Any, tensors: Tensors[Any]) -> Callable[[int], None]:
    """onnxruntime allocates the outputs. A binding that was used again would insist on their earlier shapes."""
    names = [output.name for output in session.get_outputs()]
    binding: Any = None

    def run_and_wait(call: int) -> None:
        nonlocal binding  # outlives the call, since it owns the outputs
        binding = _with_inputs(session, tensors.feed(call))
        for name in names:
            binding.bind_output(name, job.baseline_device, 0)
        session.run_with_iobinding(binding)
        tensors.outputs = binding.get_outputs()

    return run_and_wait


def _with_inputs(session: Any, feed: dict[str, Any]) -> Any:
    binding = session.io_binding()
    for name, value in feed.items():
        binding.bind_ortvalue_input(name, value)
    return binding
