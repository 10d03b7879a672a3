"""Every route but infer."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from onnx_gpu._version import __version__
from onnx_gpu.serve.bodies import BodyReader
from onnx_gpu.serve.codec import parse_object
from onnx_gpu.serve.gpus import Gpus
from onnx_gpu.serve.metrics import Metrics
from onnx_gpu.serve.model import ServedModel
from onnx_gpu.serve.refusal import Refusal, check_token, malformed, quoted
from onnx_gpu.serve.repository import Repository
from onnx_gpu.serve.settings import ServerSettings
from onnx_gpu.serve.watchdog import Watchdog

Endpoint: TypeAlias = Callable[[Request], Awaitable[Response]]

_MODEL_PATHS = "/v2/models/{name}", "/v2/models/{name}/versions/{version}"
_EXTENSIONS = ["binary_tensor_data", "model_configuration", "model_repository"]


class Routes:
    def __init__(
        self,
        repository: Repository,
        gpus: Gpus,
        metrics: Metrics,
        bodies: BodyReader,
        watchdog: Watchdog,
        settings: ServerSettings,
    ) -> None:
        self._repository, self._gpus, self._metrics, self._settings = repository, gpus, metrics, settings
        self._bodies, self._watchdog = bodies, watchdog
        self._loader = ThreadPoolExecutor(1, "onnx_gpu.load")  # loads that wait must not fill the loop's own pool

    def table(self) -> list[Route]:
        guarded = self._needing_token
        return [
            Route("/v2/health/live", self._live),
            Route("/v2/health/ready", self._ready),
            *(Route(f"{path}/ready", self._model_ready) for path in _MODEL_PATHS),
            Route("/v2", guarded(self._server_metadata)),
            *(Route(path, guarded(self._model_metadata)) for path in _MODEL_PATHS),
            *(Route(f"{path}/config", guarded(self._model_config)) for path in _MODEL_PATHS),
            *(Route(f"{path}/infer", _wrong_method, methods=["GET", "PUT"]) for path in _MODEL_PATHS),
            Route("/v2/repository/index", guarded(self._index), methods=["POST"]),
            Route("/v2/repository/models/{name}/load", guarded(self._load), methods=["POST"]),
            Route("/v2/repository/models/{name}/unload", guarded(self._unload), methods=["POST"]),
            Route("/metrics", guarded(self._scrape)),
        ]

    def _needing_token(self, endpoint: Endpoint) -> Endpoint:
        async def guarded(request: Request) -> Response:
            if self._settings.token:
                check_token(self._settings.token, dict(request.scope["headers"]).get(b"authorization", b""))
            return await endpoint(request)

        return guarded

    async def _live(self, request: Request) -> Response:
        self._check_gpus()
        return JSONResponse({"live": True})

    async def _ready(self, request: Request) -> Response:
        self._check_gpus()
        if not self._repository.is_started:
            raise Refusal(503, "the server is starting or stopping")
        return JSONResponse({"ready": True})

    async def _model_ready(self, request: Request) -> Response:
        self._check_gpus()
        return JSONResponse({"name": self._model(request).name, "ready": True})

    async def _server_metadata(self, request: Request) -> Response:
        return JSONResponse({"name": "onnx-gpu", "version": __version__, "extensions": _EXTENSIONS})

    async def _model_metadata(self, request: Request) -> Response:
        model = self._model(request)
        return JSONResponse(model.metadata(self._repository.versions(model.name)))

    async def _model_config(self, request: Request) -> Response:
        return JSONResponse(self._model(request).configuration())

    async def _index(self, request: Request) -> Response:
        only_ready = (await self._arguments(request)).get("ready")
        index = await asyncio.to_thread(self._repository.index)
        entries = [entry for entry in index if entry["state"] == "READY" or not only_ready]
        return Response(json.dumps(entries), media_type="application/json")  # in ASCII: a name may be no valid text

    async def _load(self, request: Request) -> Response:
        self._check_model_control()
        if (await self._arguments(request)).get("parameters"):
            raise malformed("load takes no parameters: the model and its config come from the repository")
        await asyncio.wrap_future(self._loader.submit(self._repository.load, request.path_params["name"]))
        return Response()

    async def _unload(self, request: Request) -> Response:
        self._check_model_control()
        await asyncio.wrap_future(self._loader.submit(self._repository.unload, request.path_params["name"]))
        return Response()

    async def _scrape(self, request: Request) -> Response:
        return Response(await asyncio.to_thread(self._metrics.render), media_type=CONTENT_TYPE_LATEST)

    def _model(self, request: Request) -> ServedModel:
        return self._repository.find(request.path_params["name"], request.path_params.get("version"))

    def _check_gpus(self) -> None:
        if self._gpus.failure:
            raise Refusal(503, self._gpus.failure)

    def _check_model_control(self) -> None:
        if not self._settings.model_control:
            raise Refusal(403, "load and unload are off; start the server with --model-control")

    async def _arguments(self, request: Request) -> dict[str, Any]:
        exchange = self._watchdog.watch(asyncio.get_running_loop())
        try:
            body = await self._bodies.read(exchange, request.receive, dict(request.scope["headers"]))
        except asyncio.CancelledError as cancellation:
            raise exchange.refusal_for(cancellation) from None
        finally:
            self._watchdog.forget(exchange)
            self._bodies.release(exchange)
        return parse_object(body) if body else {}


async def _wrong_method(request: Request) -> Response:
    raise HTTPException(405, headers={"Allow": "POST"})


async def answer_error(request: Request, error: Exception) -> Response:
    if isinstance(error, Refusal):
        return error.response()
    if not isinstance(error, HTTPException):
        return Refusal(500, f"the request failed with {type(error).__name__}; the server's log has more").response()
    response = Refusal(
        error.status_code, f"there is no route {request.method} {quoted(request.scope['path'])}"
    ).response()
    response.headers.update(error.headers or {})
    return response
