"""Ends requests that take too long or whose client has gone.

A timer and a listening task for each request would cost more than all the rest of a small one. So one timer looks at
them all, and only a request that it finds still waiting gets a listener.
"""

import asyncio
from time import monotonic
from typing import Any

from starlette.types import Receive

from onnx_gpu.serve.refusal import Refusal

CLIENT_LEFT = 499  # nginx's status for it. Only the metrics ever see it
_TICK_SECONDS = 0.05


class Exchange:
    """A request in progress."""

    __slots__ = "held_bytes", "interruption", "listener", "receive", "started_at", "task"

    def __init__(self, task: asyncio.Task[Any]) -> None:
        self.task, self.started_at = task, monotonic()
        self.held_bytes = 0
        self.receive: Receive | None = None  # set once the body is in, when all that can still come is a disconnect
        self.listener: asyncio.Task[None] | None = None
        self.interruption: Refusal | None = None

    def interrupt(self, refusal: Refusal) -> None:
        if self.interruption is None:
            self.interruption = refusal
            self.task.cancel()

    def refusal_for(self, cancellation: asyncio.CancelledError) -> Refusal:
        """Raises a cancellation that came from elsewhere."""
        if self.interruption is None or self.task.uncancel():
            raise cancellation
        return self.interruption


class Watchdog:
    def __init__(self, timeout_seconds: float) -> None:
        self._timeout = timeout_seconds
        self._watched: set[Exchange] = set()
        self._ticking_on: asyncio.AbstractEventLoop | None = None

    def watch(self, loop: asyncio.AbstractEventLoop) -> Exchange:
        """Watches the calling task until `forget`, and cancels it to interrupt it."""
        task = asyncio.current_task(loop)
        assert task is not None
        self._watched.add(exchange := Exchange(task))
        if self._ticking_on is not loop:
            self._ticking_on = loop
            loop.call_later(_TICK_SECONDS, self._tick, loop)
        return exchange

    def forget(self, exchange: Exchange) -> None:
        self._watched.discard(exchange)
        if exchange.listener:
            exchange.listener.cancel()

    def _tick(self, loop: asyncio.AbstractEventLoop) -> None:
        now = monotonic()
        for exchange in self._watched:
            age = now - exchange.started_at
            if age > self._timeout:
                status, problem = (504, "there was no result") if exchange.receive else (408, "the body did not arrive")
                exchange.interrupt(Refusal(status, f"{problem} within the server's limit of {self._timeout:g} s"))
            elif age > _TICK_SECONDS and exchange.receive and not exchange.listener:
                exchange.listener = loop.create_task(_listen_for_disconnect(exchange, exchange.receive))
        if self._watched:
            loop.call_later(_TICK_SECONDS, self._tick, loop)
        else:
            self._ticking_on = None


async def _listen_for_disconnect(exchange: Exchange, receive: Receive) -> None:
    if (await receive())["type"] == "http.disconnect":
        exchange.interrupt(Refusal(CLIENT_LEFT, "the client has gone"))
