"""onnx_gpu, through its public interface and with its default options."""

from typing import Any

import onnx_gpu
from benchmarks.gpu.job import Job
from benchmarks.gpu.measurement import Runner
from benchmarks.machine import install_emulator


def load(job: Job) -> Runner:
    if job.emulate:
        install_emulator()
    options = onnx_gpu.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    provider = "CUDAExecutionProvider", {"use_tf32": int(job.row.precision.allow_tf32)}
    session = onnx_gpu.InferenceSession(job.export.model, options, [provider])
    feed = {name: onnx_gpu.DeviceTensor.from_numpy(array) for name, array in job.export.read_feed().items()}
    stream = onnx_gpu.Stream()
    outputs: list[onnx_gpu.DeviceTensor] = []

    def run_and_wait() -> None:
        outputs[:] = session.run(None, feed, device_outputs=True, stream=stream)
        stream.synchronize()

    def describe() -> dict[str, Any]:
        parts = session.explain()["parts"]
        fallbacks = [fallback for part in parts for fallback in part["fallbacks"]]
        launches = sum(len(part["launches"]) for part in parts)
        return {
            "launches": launches,
            "captures": sum(part["captures"] for part in parts),
            "fallbacks": fallbacks,
            "detail": f"{launches} launches, {len(fallbacks)} fallbacks",
        }

    return Runner(run_and_wait, lambda: [output.numpy() for output in outputs], describe)
