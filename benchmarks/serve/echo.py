"""The yardstick: a bare starlette route that sends each body back, under uvicorn as the server sets that up."""

import sys

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from onnx_gpu.serve.process import bind, calm_garbage_collector, run_uvicorn


async def echo(request: Request) -> Response:
    return Response(await request.body(), media_type="application/octet-stream")


if __name__ == "__main__":
    calm_garbage_collector()
    listener = bind("127.0.0.1", 0)
    listener.listen()
    print(f"Listening on http://127.0.0.1:{listener.getsockname()[1]}", file=sys.stderr, flush=True)
    run_uvicorn(Starlette(routes=[Route("/v2/models/{name}/infer", echo, methods=["POST"])]), listener, 1)
