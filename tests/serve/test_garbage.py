"""The server collects cycles seldom, so no request may leave its tensors in one."""

import asyncio
import gc
import tracemalloc

import numpy as np
import pytest

from onnx_gpu.serve.app import create_app
from onnx_gpu.serve.settings import ServerSettings
from tests.serve.support import binary_request, lookup, store

pytestmark = pytest.mark.anyio

COUNT = 1 << 17
BATCHING = "max_batch_size: 1000000 dynamic_batching { max_queue_delay_microseconds: 1000 }"
REQUESTS = {
    "answered": (binary_request("INT64", [COUNT], np.zeros(COUNT, np.int64).tobytes()), 200),
    "failed in its run": (binary_request("INT64", [COUNT], np.full(COUNT, 10, np.int64).tobytes()), 400),
    "of the wrong type": (binary_request("FP64", [COUNT], bytes(8 * COUNT)), 400),
    "not JSON": ({"content": b"x" * (8 * COUNT), "headers": {}}, 400),
}


async def status_of(app, content, headers):
    """Without httpx, which has cycles of its own. Like uvicorn, it gives the application a fresh body."""
    messages, statuses = asyncio.Queue(), []
    messages.put_nowait({"type": "http.request", "body": bytes(bytearray(content))})

    async def send(message):
        statuses.append(message.get("status"))

    fields = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
    await app({"type": "http", "method": "POST", "path": "/v2/models/m/infer", "headers": fields}, messages.get, send)
    return statuses[0]


@pytest.mark.parametrize("provider", ["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.slow])])
@pytest.mark.parametrize("config", ["", BATCHING], ids=["alone", "batched"])
@pytest.mark.parametrize("kind", REQUESTS)
async def test_a_request_is_freed_without_the_collector(tmp_path, provider, config, kind):
    request, status = REQUESTS[kind]
    app = create_app(store(tmp_path, "m", lookup(), config=config), ServerSettings(provider=provider))
    app.start()
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(4):
            assert await asyncio.gather(status_of(app, **request), status_of(app, **request)) == [status] * 2
        app.stop()  # or a thread may still hold the last batch
        held = tracemalloc.get_traced_memory()[0]
        gc.collect()
        assert held - tracemalloc.get_traced_memory()[0] < 8 * COUNT
    finally:
        tracemalloc.stop()
        gc.enable()
        app.stop()
