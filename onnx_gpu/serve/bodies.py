"""Receives request bodies, within a limit for each and a limit for all that are held at once."""

import asyncio
import zlib

from starlette.types import Receive

from onnx_gpu.serve.refusal import Refusal, malformed, quoted
from onnx_gpu.serve.watchdog import CLIENT_LEFT, Exchange

_LARGEST_BODIES_HELD = 16
_MIN_BYTES_HELD = 64 << 20
_WINDOW_BITS = {b"gzip": zlib.MAX_WBITS | 16, b"deflate": zlib.MAX_WBITS}
_INFLATED_AT_ONCE = 1 << 18


class BodyReader:
    """Only bytes that have arrived count, so a client that promises a body and stalls holds nothing."""

    def __init__(self, max_body_bytes: int) -> None:
        self._most = max_body_bytes
        self._room = max(_LARGEST_BODIES_HELD * max_body_bytes, _MIN_BYTES_HELD)

    async def read(self, exchange: Exchange, receive: Receive, headers: dict[bytes, bytes]) -> bytes:
        """The bytes count as held until `release`."""
        if b"content-length" in headers and byte_count(headers, b"content-length") > self._most:
            raise self._too_large("")
        chunks = []
        while True:
            message = await receive()
            if message["type"] != "http.request":
                raise Refusal(CLIENT_LEFT, "the client has gone")
            chunks.append(chunk := message.get("body", b""))
            self._hold(exchange, len(chunk), "")
            if not message.get("more_body"):
                break
        body = b"".join(chunks)
        encoding = headers.get(b"content-encoding")
        if encoding is None or encoding.lower() == b"identity":
            return body
        self.release(exchange)
        return await self._inflate(exchange, body, encoding.lower())

    def release(self, exchange: Exchange) -> None:
        self._room += exchange.held_bytes
        exchange.held_bytes = 0

    async def _inflate(self, exchange: Exchange, body: bytes, encoding: bytes) -> bytes:
        """In steps, between which the limits are checked and other requests get their turn."""
        if encoding not in _WINDOW_BITS:
            raise Refusal(415, f"Content-Encoding must be gzip or deflate, not {quoted(encoding.decode('latin-1'))}")
        stream, pieces = zlib.decompressobj(_WINDOW_BITS[encoding]), []
        try:
            for start in range(0, len(body), _INFLATED_AT_ONCE):
                pending = body[start : start + _INFLATED_AT_ONCE]
                while piece := stream.decompress(pending, _INFLATED_AT_ONCE):
                    self._hold(exchange, len(piece), " once decompressed")
                    pieces.append(piece)
                    pending = b"" if stream.eof else stream.unconsumed_tail
                    await asyncio.sleep(0)
                if stream.unused_data:
                    raise zlib.error("bytes follow its end")
            if not stream.eof:
                raise zlib.error("it is cut short")
        except zlib.error as error:
            raise malformed(f"the body is not valid {encoding.decode()}: {error}") from None
        return b"".join(pieces)

    def _hold(self, exchange: Exchange, count: int, when: str) -> None:
        exchange.held_bytes += count
        self._room -= count
        if exchange.held_bytes > self._most:
            raise self._too_large(when)
        if self._room < 0:
            raise Refusal(503, "the server holds too many bytes of requests; try again later")

    def _too_large(self, when: str) -> Refusal:
        return Refusal(413, f"the body is over the server's limit of {self._most} bytes{when}")


def byte_count(headers: dict[bytes, bytes], name: bytes) -> int:
    text = headers[name]
    if not text.isdigit() or len(text) > 18:
        raise malformed(f"{name.decode().title()} must be a number of bytes, not {quoted(text.decode('latin-1'))}")
    return int(text)
