"""Which GPUs a server uses, and whether they still work."""

from typing import Any

from onnx_gpu.device.device import get_device
from onnx_gpu.device.stream import Stream
from onnx_gpu.errors import EPFail, InvalidArgument
from onnx_gpu.execution.provider import CPU, CUDA
from onnx_gpu.serve.settings import ServerSettings, logger
from onnx_gpu.session.provider_selection import provider_class


class Gpus:
    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self.ids: tuple[int, ...] = ()  # none on the CPU
        self.failure: str | None = None  # once set, only a new process can use the GPU again

    def open(self) -> None:
        settings = self._settings
        reason = "--provider is cpu" if settings.provider == "cpu" else provider_class(CUDA).why_unavailable()
        if reason is None:
            self.ids = tuple(get_device(device_id).id for device_id in settings.gpus)
        elif settings.provider == "cuda":
            raise EPFail(f"{CUDA} is not available: {reason}\nTo serve on the CPU instead, use --provider cpu.")
        elif settings.cuda_options or settings.gpus != ServerSettings.gpus:
            raise InvalidArgument(f"--gpus and --option are for the CUDA provider, which is not in use: {reason}")
        elif settings.provider == "auto":
            logger.warning("Serving on the CPU, since %s is not available: %s", CUDA, reason)

    def replica_providers(self) -> list[tuple[str, dict[str, Any]]]:
        options = self._settings.cuda_options
        return [(CUDA, {**options, "device_id": device_id}) for device_id in self.ids] or [(CPU, {})]

    def check_after_failure(self) -> None:
        """Most driver errors pass. Those that poison the context come back from every later call."""
        for device_id in self.ids:
            try:
                Stream(device_id).synchronize()
            except EPFail as error:
                if self.failure is None:
                    self.failure = f"GPU {device_id} has failed, and the server must be restarted: {error.reason}"
                    logger.critical("%s", self.failure)
