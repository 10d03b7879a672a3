"""onnxruntime's CUDA and TensorRT providers, with inputs and outputs bound to device memory."""

from typing import Any

import onnxruntime

from benchmarks.gpu.job import Job
from benchmarks.gpu.measurement import Runner
from benchmarks.processes import NotRun

_CPU, _CUDA, _TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"


def load_cuda(job: Job) -> Runner:
    return _load(job, {_CPU: {}} if job.emulate else {_CUDA: _cuda_options(job)})


def load_graph(job: Job) -> Runner:
    """Apart from `load_cuda`, because onnxruntime refuses to capture a model that it partly runs on the CPU."""
    return _load(job, {_CUDA: _cuda_options(job) | {"enable_cuda_graph": "1"}})


def load_tensorrt(job: Job) -> Runner:
    options = {"trt_fp16_enable": job.row.precision.dtype == "float16", "trt_cuda_graph_enable": True}
    return _load(job, {_TENSORRT: options, _CUDA: _cuda_options(job)})


def _cuda_options(job: Job) -> dict[str, Any]:
    return {"use_tf32": str(int(job.row.precision.allow_tf32))}


def _load(job: Job, providers: dict[str, dict[str, Any]]) -> Runner:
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

    binding = session.io_binding()
    inputs = {
        name: onnxruntime.OrtValue.ortvalue_from_numpy(array, job.baseline_device, 0)
        for name, array in job.export.read_feed().items()
    }
    outputs = {
        name: onnxruntime.OrtValue.ortvalue_from_shape_and_type(
            array.shape, array.astype(job.row.precision.dtype).dtype.type, job.baseline_device, 0
        )
        for name, array in job.export.read_expected().items()
    }
    for name, value in inputs.items():
        binding.bind_ortvalue_input(name, value)
    for name, value in outputs.items():
        binding.bind_ortvalue_output(name, value)
    binding.synchronize_inputs()

    def run_and_wait(_keep_alive: object = inputs) -> None:
        session.run_with_iobinding(binding)  # waits for its stream before it returns

    return Runner(run_and_wait, lambda: [value.numpy() for value in outputs.values()])
