"""TensorRT 10 or later through its own API, with static shapes, in a CUDA graph. CuPy holds the tensors."""

from pathlib import Path
from typing import Any

import cupy
import tensorrt

from benchmarks.gpu.job import Job, Tensors
from benchmarks.gpu.measurement import Runner
from benchmarks.processes import NotRun, Outcome

_OLDEST_MAJOR = 10  # the first that takes int64 inputs


def measure_engine(job: Job) -> Outcome:
    """Only the replay is timed: the inputs already lie in the buffers that were captured."""
    if int(tensorrt.__version__.partition(".")[0]) < _OLDEST_MAJOR:
        raise NotRun(f"TensorRT {tensorrt.__version__} is older than {_OLDEST_MAJOR}")
    logger = tensorrt.Logger(tensorrt.Logger.WARNING)
    runtime = tensorrt.Runtime(logger)
    engine = _required(runtime.deserialize_cuda_engine(_build(job.export.model, logger)), "load its engine")
    context = _required(engine.create_execution_context(), "make an execution context")

    tensors = Tensors(job, cupy.asarray)
    outputs = {
        name: cupy.empty(tuple(engine.get_tensor_shape(name)), tensorrt.nptype(engine.get_tensor_dtype(name)))
        for name in job.export.script.checked
    }
    tensors.outputs = list(outputs.values())
    for name, tensor in (tensors.feed(0) | outputs).items():
        _required(context.set_tensor_address(name, tensor.data.ptr), f"bind {name}")
    cupy.cuda.Device().synchronize()

    stream = cupy.cuda.Stream(non_blocking=True)
    _required(context.execute_async_v3(stream.ptr), "run")  # its first run does work that cannot be captured
    stream.synchronize()
    stream.begin_capture()
    _required(context.execute_async_v3(stream.ptr), "run under capture")
    graph = stream.end_capture()

    def run_and_wait(call: int) -> None:
        graph.launch(stream)
        stream.synchronize()

    return job.measure(Runner(run_and_wait, lambda: [output.get() for output in tensors.checked_outputs]))


def _build(model: Path, logger: Any) -> Any:
    """Strongly typed, which is all that TensorRT 11 has: it computes in the file's types, with TF32 allowed."""
    builder = tensorrt.Builder(logger)
    network = builder.create_network(1 << int(tensorrt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = tensorrt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(model)):  # by path, so that it finds the external data
        errors = "; ".join(str(parser.get_error(number)) for number in range(parser.num_errors))
        raise RuntimeError(f"TensorRT could not parse the model: {errors}")
    return _required(builder.build_serialized_network(network, builder.create_builder_config()), "build an engine")


def _required(result: Any, action: str) -> Any:
    """TensorRT logs a failure, and returns None or False."""
    if result is None or result is False:
        raise RuntimeError(f"TensorRT could not {action}")
    return result
