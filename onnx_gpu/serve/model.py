"""One version of a model, ready to serve: its replicas, their threads and their queue."""

from pathlib import Path
from time import monotonic
from typing import Any

from onnx_gpu.serve.codec import Codec
from onnx_gpu.serve.gpus import Gpus
from onnx_gpu.serve.job_queue import JobQueue
from onnx_gpu.serve.metrics import ModelStatistics
from onnx_gpu.serve.model_config import ModelConfig
from onnx_gpu.serve.settings import ServerSettings, logger
from onnx_gpu.serve.signature import Signature, TensorSpec
from onnx_gpu.serve.warm_up import warm_up
from onnx_gpu.serve.worker import CompilingWorker, Worker
from onnx_gpu.session.inference_session import InferenceSession

_PLATFORM = "onnxruntime_onnx"  # Triton's name for ONNX models, which its tools look for


class ServedModel:
    def __init__(
        self,
        name: str,
        version: str,
        path: Path,
        config: ModelConfig,
        settings: ServerSettings,
        gpus: Gpus,
        statistics: ModelStatistics,
    ) -> None:
        self.name, self.version, self.statistics = name, version, statistics
        self._config, self._timeout = config, settings.timeout_seconds
        title = f"Version {version} of {name!r}"
        self._sessions = [InferenceSession(path, providers=[provider]) for provider in gpus.replica_providers()]
        first = self._sessions[0]
        self._signature = Signature(first.get_inputs(), first.get_outputs(), config.max_batch_size)
        for output in self._signature.outputs_left_out:
            logger.warning("%s is served without output %r: the protocol has no %s", title, output.name, output.type)
        if settings.warm_up:
            for session in self._sessions:
                warm_up(title, session, self._signature, config.shapes, settings.timeout_seconds)

        self.codec = Codec(name, version, self._signature)
        batch_rows = config.max_batch_size if config.batches else 0
        self.queue = JobQueue(settings.max_queue, batch_rows, config.max_queue_delay_microseconds / 1e6, statistics)
        self._compilers = {
            session: CompilingWorker(title, session, self.queue, gpus, self._timeout)
            for session in (self._sessions if gpus.ids else ())
        }
        self._workers = [
            Worker(title, session, self.queue, gpus, self._timeout, self._compilers.get(session))
            for session in self._sessions * settings.concurrent_runs
        ]
        for worker in (*self._workers, *self._compilers.values()):
            worker.start()
        logger.info("%s is ready on %s", title, ", ".join(f"GPU {each}" for each in gpus.ids) or "the CPU")

    def close(self) -> None:
        """Waits for the requests that it has accepted, all of which end within the timeout."""
        self.queue.close()
        deadline = monotonic() + min(self._timeout, 86_400)
        for worker in self._workers:
            worker.join(max(deadline - monotonic(), 0))
        for compiler in self._compilers.values():  # only now, since the others hand it work
            compiler.hand_over([])
            compiler.join(max(deadline - monotonic(), 0))
        for session in self._sessions:
            session.close()

    def metadata(self, versions: list[str]) -> dict[str, Any]:
        def describe(spec: TensorSpec) -> dict[str, Any]:
            return {"name": spec.name, "datatype": spec.datatype, "shape": spec.listed_shape}

        return {
            "name": self.name,
            "versions": versions,
            "platform": _PLATFORM,
            "inputs": [describe(spec) for spec in self._signature.inputs.values()],
            "outputs": [describe(spec) for spec in self._signature.outputs.values()],
        }

    def configuration(self) -> dict[str, Any]:
        """What is in effect, in the form of Triton's, whose `dims` leave out the batch axis."""
        config = self._config

        def describe(spec: TensorSpec) -> dict[str, Any]:
            data_type = "TYPE_STRING" if spec.datatype == "BYTES" else f"TYPE_{spec.datatype}"
            dims = spec.listed_shape[1:] if config.max_batch_size else spec.listed_shape
            return {"name": spec.name, "data_type": data_type, "dims": dims}

        batching = {"dynamic_batching": {"max_queue_delay_microseconds": config.max_queue_delay_microseconds}}
        return {
            "name": self.name,
            "platform": _PLATFORM,
            "backend": "onnxruntime",
            "max_batch_size": config.max_batch_size,
            "input": [describe(spec) | {"optional": spec.is_optional} for spec in self._signature.inputs.values()],
            "output": [describe(spec) for spec in self._signature.outputs.values()],
            **(batching if self.queue.batch_rows else {}),
        }
