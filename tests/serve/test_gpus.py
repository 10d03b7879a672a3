"""Replicas, warm-up, GPU metrics and liveness."""

import numpy as np
import pytest

from onnx_gpu import EPFail, InvalidArgument, get_arena
from onnx_gpu.device import driver
from tests.emulator import statuses
from tests.serve.support import Gate, data_of, error_of, scale, serving, store
from tests.support import CUDA, parse_model

pytestmark = [pytest.mark.anyio, pytest.mark.cuda]

ONE = np.float32([[1]])


async def test_each_gpu_has_a_replica_and_metrics(tmp_path, emulator, monkeypatch):
    emulator.device_count = 2
    monkeypatch.setattr(emulator, "load_percent", {0: 10, 1: 90})
    async with serving(store(tmp_path, "m", scale()), provider="cuda", gpus=(0, 1)) as client:
        gate, tasks = Gate(monkeypatch), [client.infer(ONE), client.infer(ONE)]
        await gate.until_holding(2)
        gate.open()
        assert [data_of(await task) for task in tasks] == [[2], [2]]
        assert {session.get_provider_options()[CUDA]["device_id"] for session in gate.sessions} == {"0", "1"}
        assert await client.metric("device_utilization_ratio", gpu="1") == 0.9
        assert await client.metric("arena_reserved_bytes", gpu="1") == get_arena(1).stats().reserved_bytes > 0
        assert 0 < await client.metric("device_memory_free_bytes") < await client.metric("device_memory_total_bytes")


async def test_a_gpu_that_is_not_there_stops_the_start(tmp_path):
    with pytest.raises(InvalidArgument, match="99"):
        async with serving(store(tmp_path, "m", scale()), provider="cuda", gpus=(0, 99)):
            pass


async def test_the_first_request_is_one_graph_launch(tmp_path, emulator):
    model = "g (float[n, 4] x) => (float[n, 4] y) { a = Softmax <axis = 0> (x) y = Softmax <axis = 1> (a) }"
    async with serving(store(tmp_path, "m", model), provider="cuda") as client:
        loaded, captures, submissions = emulator.kernels_loaded, emulator.captures, emulator.submissions
        assert data_of(await client.infer(np.float32([[1, 2, 3, 4]]))) == [0.25] * 4
        assert (emulator.kernels_loaded, emulator.captures, emulator.submissions) == (loaded, captures, submissions + 1)


async def test_unloading_gives_the_weights_back(tmp_path):
    model = parse_model("g (int64[n] x) => (float[n] y) { y = Gather(w, x) }", w=np.arange(1 << 20, dtype=np.float32))
    async with serving(store(tmp_path, "m", model), provider="cuda", model_control=True) as client:
        assert data_of(await client.infer(np.int64([7]))) == [7]
        loaded = get_arena(0).stats().in_use_bytes
        await client.post("/v2/repository/models/m/unload")
        assert get_arena(0).stats().in_use_bytes <= loaded - (4 << 20)


@pytest.mark.parametrize("is_poisoned", [False, True])
async def test_liveness_ends_only_if_the_context_is_poisoned(tmp_path, emulator, monkeypatch, is_poisoned):
    def fail(stream):
        raise EPFail("an illegal memory access was encountered")

    async with serving(store(tmp_path, "m", scale()), provider="cuda", warm_up=False) as client:
        emulator.fail_next("launchKernel", statuses.LAUNCH_FAILURE)
        with monkeypatch.context() as patch:
            if is_poisoned:
                patch.setattr(driver, "wait_for_stream", fail)
            assert error_of(await client.infer(ONE), 503 if is_poisoned else 500)
        later = [await client.get(f"/v2/{path}") for path in ("health/live", "health/ready", "models/m/ready")]
        later.append(await client.infer(ONE))
        assert {response.status_code for response in later} == {503 if is_poisoned else 200}
        assert all(("must be restarted" in response.text) == is_poisoned for response in later)
        assert await client.metric("requests_total") == 2
