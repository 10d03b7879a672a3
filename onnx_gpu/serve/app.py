"""The ASGI application."""

import asyncio
import contextlib
import os
import re
from collections.abc import AsyncIterator
from pathlib import Path

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from onnx_gpu.serve.bodies import BodyReader
from onnx_gpu.serve.gpus import Gpus
from onnx_gpu.serve.infer import InferRoute
from onnx_gpu.serve.metrics import Metrics
from onnx_gpu.serve.refusal import Refusal
from onnx_gpu.serve.repository import Repository
from onnx_gpu.serve.routes import Routes, answer_error
from onnx_gpu.serve.settings import ServerSettings
from onnx_gpu.serve.watchdog import Watchdog

_INFER_PATH = re.compile("/v2/models/([^/]+)(?:/versions/([^/]+))?/infer")


class ServerApp:
    """Its lifespan calls `start` and `stop`. A host that runs no lifespan calls them itself, from any thread.

    Requests must all come from one event loop.
    """

    def __init__(self, path: Path, settings: ServerSettings) -> None:
        self._gpus = gpus = Gpus(settings)
        self._repository = repository = Repository(path, settings, gpus)
        metrics = Metrics(repository.statistics, gpus)
        bodies, watchdog = BodyReader(settings.max_body_bytes), Watchdog(settings.timeout_seconds)
        self._infer = InferRoute(repository, gpus, bodies, watchdog, settings.token, metrics.unmatched)
        self._others = Starlette(
            routes=Routes(repository, gpus, metrics, bodies, watchdog, settings).table(),
            exception_handlers=dict.fromkeys((Refusal, HTTPException, Exception), answer_error),
            lifespan=self._lifespan,
        )

    def start(self) -> None:
        """Load and warm up every model, or raise an `OnnxGpuError`. A second call does nothing."""
        self._repository.start()

    def stop(self) -> None:
        """Wait for the runs of the queued requests, and let go of the models."""
        self._repository.stop()

    @property
    def failure(self) -> str | None:
        """Why liveness is false, for a host that has health checks of its own."""
        return self._gpus.failure

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "POST":
            path = scope["path"].removeprefix(scope.get("root_path", "").rstrip("/"))
            if route := _INFER_PATH.fullmatch(path):
                await self._infer.answer(route[1], route[2], scope, receive, send)
                return
        await self._others(scope, receive, send)

    @contextlib.asynccontextmanager
    async def _lifespan(self, app: Starlette) -> AsyncIterator[None]:
        await asyncio.to_thread(self.start)
        try:
            yield
        finally:
            await asyncio.to_thread(self.stop)


def create_app(path: str | os.PathLike[str], settings: ServerSettings | None = None) -> ServerApp:
    """For a model file or a repository. Nothing is read until the application starts."""
    return ServerApp(Path(path), settings or ServerSettings())
