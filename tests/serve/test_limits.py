"""The token, and the bounds on bodies, queues and time."""

import asyncio
import gzip
import tracemalloc
import zlib

import numpy as np
import pytest

from tests.serve.support import Gate, counter, data_of, error_of, json_request, scale, serving, store

pytestmark = pytest.mark.anyio

INFER = "/v2/models/m/infer"
ONE = np.float32([[1]])
BODY = json_request(ONE).encode()


def start_by_hand(client, *messages):
    """A request whose client has sent these so far. Gives its task, a queue for more, and what the server sent."""
    incoming, sent = asyncio.Queue(), []
    for message in messages:
        incoming.put_nowait({"type": "http.request", **message})

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": INFER, "headers": []}
    return asyncio.ensure_future(client.app(scope, incoming.get, send)), incoming, sent


async def test_only_health_is_open_without_the_token(tmp_path):
    guarded = [("GET", path) for path in ("/v2", "/v2/models/m", "/v2/models/m/versions/1/config", "/metrics")]
    guarded += [("POST", f"/v2/repository/{path}") for path in ("index", "models/m/load")] + [("POST", INFER)]
    async with serving(store(tmp_path, "m", scale()), token="secret", model_control=True) as client:
        for path in "/v2/health/live", "/v2/health/ready", "/v2/models/m/ready":
            assert (await client.get(path)).status_code == 200
        for method, path in guarded:
            for given, status in ("", 401), ("Bearer secre", 401), ("Basic secret", 401), ("bearer secret", 200):
                response = await client.request(method, path, content=BODY, headers={"Authorization": given})
                assert response.status_code == status, (path, given)
        assert (await client.post("/v2/repository/models/m/unload")).headers["WWW-Authenticate"] == "Bearer"


async def test_a_body_is_limited_whether_or_not_it_states_its_length(tmp_path):
    async def endless():
        while True:
            yield b" " * 100

    async with serving(store(tmp_path, "m", scale()), max_body_bytes=1000) as client:
        assert data_of(await client.post(INFER, content=BODY.ljust(1000))) == [2]
        for path in INFER, "/v2/repository/index":
            for content in BODY.ljust(1001), endless():
                assert "1000 bytes" in error_of(await client.post(path, content=content), 413)


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
async def test_compressed_bodies(tmp_path, encoding, compress):
    headers, huge = {"Content-Encoding": encoding}, compress(bytes(64 << 20), 1)
    x = np.random.default_rng(0).integers(0, 1 << 20, (1, 100_000)).astype(np.float32)  # more than one step of input
    async with serving(store(tmp_path, "m", scale()), max_body_bytes=2 << 20) as client:
        body = compress(json_request(x).encode(), 1)
        assert data_of(await client.post(INFER, content=body, headers=headers)) == (x[0] * 2).tolist()
        for broken in BODY, body[:-3], body + b"more":
            assert f"not valid {encoding}" in error_of(await client.post(INFER, content=broken, headers=headers), 400)
        assert "'br'" in error_of(await client.post(INFER, content=BODY, headers={"Content-Encoding": "br"}), 415)
        tracemalloc.start()
        try:
            assert "once decompressed" in error_of(await client.post(INFER, content=huge, headers=headers), 413)
            assert tracemalloc.get_traced_memory()[1] < 8 << 20
        finally:
            tracemalloc.stop()


async def test_a_full_queue_refuses_and_a_run_does_not_hold_up_health(tmp_path, monkeypatch):
    async with serving(store(tmp_path, "m", scale()), max_queue=2) as client:
        gate, tasks = Gate(monkeypatch), [client.infer(ONE)]
        await gate.until_holding()
        tasks += [client.infer(ONE) for _ in range(2)]
        await client.until_queued(2)
        assert "queue is full" in error_of(await client.infer(ONE), 429)
        assert (await client.get("/v2/health/live")).status_code == 200
        gate.open()
        assert [data_of(await task) for task in tasks] == [[2]] * 3


@pytest.mark.parametrize("provider", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
async def test_a_run_that_does_not_end_is_stopped(tmp_path, provider):
    async with serving(store(tmp_path, "m", counter()), provider=provider, timeout_seconds=2) as client:
        assert "limit of 2 s" in error_of(await client.infer(np.int64(2**62)), 504)
        assert data_of(await client.infer(np.int64(3))) == [3]  # so its thread is free again


async def test_a_client_that_stalls_holds_no_place_in_the_queue(tmp_path):
    async with serving(store(tmp_path, "m", scale()), max_queue=1, timeout_seconds=1) as client:
        task, _, sent = start_by_hand(client, {"body": b"{", "more_body": True})
        assert data_of(await client.infer(ONE)) == [2]
        await task
        assert sent[0]["status"] == 408


async def test_a_client_that_leaves_gives_up_its_place(tmp_path, monkeypatch):
    async with serving(store(tmp_path, "m", scale())) as client:
        gate, first = Gate(monkeypatch), client.infer(ONE)
        await gate.until_holding()
        task, incoming, _ = start_by_hand(client, {"body": BODY})
        await client.until_queued(1)
        incoming.put_nowait({"type": "http.disconnect"})
        await task
        assert await client.metric("queue_length") == 0
        gate.open()
        assert data_of(await first) == [2]
        assert (len(gate.shapes), await client.metric("requests_total", status="499")) == (1, 1)


async def test_a_batch_goes_on_for_those_who_still_wait(tmp_path, monkeypatch):
    config = "max_batch_size: 2 dynamic_batching { max_queue_delay_microseconds: 3600000000 }"
    async with serving(store(tmp_path, "m", scale(), config=config)) as client:
        gate, staying = Gate(monkeypatch), client.infer(ONE)
        task, incoming, _ = start_by_hand(client, {"body": BODY})
        await gate.until_holding()
        incoming.put_nowait({"type": "http.disconnect"})
        await task
        gate.open()
        assert (data_of(await staying), gate.shapes) == ([2], [(2, 1)])


async def test_the_bytes_held_for_all_requests_are_limited(tmp_path):
    part = {"body": bytes(4 << 20), "more_body": True}
    async with serving(store(tmp_path, "m", scale()), max_body_bytes=4 << 20) as client:
        stalled = [start_by_hand(client, part) for _ in range(16)]
        assert "too many bytes" in error_of(await client.infer(ONE), 503)
        for task, incoming, _ in stalled:
            incoming.put_nowait({"type": "http.disconnect"})
            await task
        assert data_of(await client.infer(ONE)) == [2]
