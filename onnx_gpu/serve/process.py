"""The server as a process of its own: its socket, its log and its signals."""

import gc
import ipaddress
import logging
import math
import signal
import socket
import sys
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp

from onnx_gpu.errors import Fail
from onnx_gpu.serve.app import create_app
from onnx_gpu.serve.http_protocol import HttpProtocol
from onnx_gpu.serve.settings import ServerSettings, logger
from onnx_gpu.tools.terminal import printable

_KEEP_ALIVE_SECONDS = 75  # over the usual balancer's 60, so that it never reuses a connection just as we close it
_SECONDS_TO_SEND = 5
_OBJECTS_BETWEEN_COLLECTIONS = 20_000


class _PlainFormatter(logging.Formatter):
    """Messages quote models. Such text can neither act on a terminal nor pass for a record of its own."""

    def format(self, record: logging.LogRecord) -> str:
        return "\n  ".join(map(printable, super().format(record).split("\n")))


def serve_until_signalled(path: Path, settings: ServerSettings, host: str, port: int) -> None:
    _start_logging()
    calm_garbage_collector()
    # uvicorn drains, and then passes the signal on to this.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(0))
    with bind(host, port) as listener:  # first, so that a port in use is found before a long load
        app = create_app(path, settings)
        app.start()
        try:
            address, port = listener.getsockname()[:2]
            if not settings.token and not ipaddress.ip_address(address).is_loopback:
                logger.warning("There is no token, so whoever can reach %s can use the models", address)
            _listen(listener)
            logger.info("Listening on http://%s:%d", f"[{address}]" if ":" in address else address, port)
            run_uvicorn(app, listener, settings.timeout_seconds)
        finally:
            app.stop()
            logger.info("Stopped")


def calm_garbage_collector() -> None:
    """By default it keeps visiting the requests in progress, and stalls them all to visit the imported modules.

    Call this before any model is loaded, since what exists now is never collected.
    """
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


def bind(host: str, port: int) -> socket.socket:
    try:
        # IPv4 first, since most clients mean that by `localhost`.
        family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        listener = socket.socket(family, kind, protocol)
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        except OSError:
            listener.close()
            raise
    except (OSError, UnicodeError) as error:
        raise Fail(f"cannot listen on {host!r}, port {port}: {error}") from error
    return listener


def run_uvicorn(app: ASGIApp, listener: socket.socket, timeout_seconds: float) -> None:
    config = uvicorn.Config(
        app,
        http=HttpProtocol,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=math.ceil(timeout_seconds) + _SECONDS_TO_SEND,
    )
    uvicorn.Server(config).run([listener])


def _listen(listener: socket.socket) -> None:
    try:
        listener.listen()
    except OSError as error:  # another server bound the port too, and was ready first
        raise Fail(f"cannot listen on port {listener.getsockname()[1]}: {error}") from error


def _start_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_PlainFormatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logger.setLevel(logging.INFO)
