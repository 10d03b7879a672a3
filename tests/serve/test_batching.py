import asyncio

import numpy as np
import onnx
import pytest

from onnx_gpu import InvalidArgument
from tests.serve.support import Gate, data_of, error_of, lookup, scale, serving, store

pytestmark = pytest.mark.anyio

BATCHING = "max_batch_size: 4 dynamic_batching {}"
AN_HOUR = 3600 * 10**6


async def queue_behind_a_run(client, monkeypatch, requests):
    """The answers, and the shapes of the runs that gave them."""
    gate = Gate(monkeypatch)
    blocker, tasks = client.infer(requests[0][0]), []
    await gate.until_holding()
    for x, fields in requests:
        tasks.append(client.infer(x, **fields))
        await client.until_queued(len(tasks))
    gate.open()
    await blocker
    return await asyncio.gather(*tasks), gate.shapes[1:]


async def test_requests_of_one_shape_share_runs_up_to_the_size(tmp_path, monkeypatch):
    shapes = [(1, 2), (1, 3), (2, 2), (1, 2), (3, 2), (2, 3)]
    arrays = [np.full(shape, number, np.float32) for number, shape in enumerate(shapes)]
    async with serving(store(tmp_path, "m", scale(), config=BATCHING)) as client:
        answers, runs = await queue_behind_a_run(client, monkeypatch, [(x, {}) for x in arrays])
        assert (await client.metric("batch_size_count"), await client.metric("batch_size_sum")) == (4, 11)
    assert runs == [(4, 2), (3, 3), (3, 2)]
    assert list(map(data_of, answers)) == [(x * 2).ravel().tolist() for x in arrays]


@pytest.mark.parametrize("config", [None, "max_batch_size: 4"])
async def test_nothing_is_batched_unless_asked(tmp_path, monkeypatch, config):
    async with serving(store(tmp_path, "m", scale(), config=config)) as client:
        _, runs = await queue_behind_a_run(client, monkeypatch, [(np.float32([[1]]), {})] * 2)
    assert runs == [(1, 1), (1, 1)]


async def test_requests_for_other_outputs_do_not_share_a_run(tmp_path, monkeypatch):
    model = "g (float[n] x) => (float[n] a, float[n] b) { a = Neg(x) b = Add(x, x) }"
    requests = [(np.float32([1]), {"outputs": [{"name": name}]}) for name in "aba"]
    async with serving(store(tmp_path, "m", model, config=BATCHING)) as client:
        answers, runs = await queue_behind_a_run(client, monkeypatch, requests)
    assert (runs, list(map(data_of, answers))) == ([(2,), (1,)], [[-1], [2], [-1]])


@pytest.mark.parametrize("provider", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
async def test_a_bad_request_fails_alone(tmp_path, monkeypatch, provider):
    async with serving(store(tmp_path, "m", lookup(), config=BATCHING), provider=provider) as client:
        answers, runs = await queue_behind_a_run(client, monkeypatch, [(np.int64([n]), {}) for n in (1, 99, 3)])
    assert runs == [(3,), (1,), (1,), (1,)]
    assert (data_of(answers[0]), data_of(answers[2])) == ([10], [30])
    assert "Gather" in error_of(answers[1], 400)


@pytest.mark.slow
async def test_a_request_that_never_ends_times_out_alone(tmp_path, caplog):
    body = "b (int64 i, bool go, int64[n] a) => (bool on, int64[n] b) { on = Identity(go) b = Identity(a) }"
    turns = "turns = ReduceMax <keepdims = 0> (x)"
    model = f'g (int64[n] x) => (int64[n] y) {{ {turns} y = Loop(turns, "", x) <body = {body}> }}'
    config = f"max_batch_size: 2 dynamic_batching {{ max_queue_delay_microseconds: {AN_HOUR} }}"
    async with serving(store(tmp_path, "m", model, config=config), timeout_seconds=3) as client:
        endless, good = client.infer(np.int64([2**62])), client.infer(np.int64([3]))
        assert data_of(await good) == [3] and error_of(await endless, 504)
    assert "stopped at half the timeout" in caplog.text


@pytest.mark.parametrize(("rows", "max_queue"), [(2, 9), (9, 2)], ids=["batch", "queue"])
async def test_the_delay_ends_when_there_is_no_more_room(tmp_path, rows, max_queue):
    onnx.save(scale(), path := tmp_path / "m.onnx")
    async with serving(path, max_batch_size=rows, max_queue_delay_microseconds=AN_HOUR, max_queue=max_queue) as client:
        first = client.infer(np.float32([[1]]))
        await client.until_queued(1)
        assert (data_of(await client.infer(np.float32([[2]]))), data_of(await first)) == ([4], [2])
        assert await client.metric("batch_size_count") == 1


async def test_a_lone_request_runs_after_the_delay(tmp_path):
    config = "max_batch_size: 4 dynamic_batching { max_queue_delay_microseconds: 20000 }"
    async with serving(store(tmp_path, "m", scale(), config=config)) as client:
        assert data_of(await client.infer(np.float32([[1]]))) == [2]
        assert await client.metric("queue_duration_seconds_sum") > 0.0199


async def test_a_request_must_fit_a_batch(tmp_path):
    model = "g (float[n] a, float[n] b) => (float[n] y) { y = Add(a, b) }"
    async with serving(store(tmp_path, "m", model, config=BATCHING)) as client:
        for sizes, cause in ((5, 5), "batch size of 1 to 4"), ((2, 1), "'b': it has 1 rows, but 'a' has 2"):
            inputs = [
                {"name": name, "datatype": "FP32", "shape": [size], "data": [0] * size}
                for name, size in zip("ab", sizes, strict=True)
            ]
            assert cause in error_of(await client.post("/v2/models/m/infer", json={"inputs": inputs}), 400)


TRANSPOSE = "g (float[n, m] x) => (float[m, n] y) { y = Transpose(x) }"


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("g (float[1, m] x) => (float[1, m] y) { y = Neg(x) }", r"input 'x' has shape \[1, -1\]"),
        ("g (float[n] x) => (float[1] y) { y = ReduceSum(x) }", r"output 'y' has shape \[1\]"),
        (TRANSPOSE, "first axis of output 'y' is not the batch"),
    ],
)
async def test_a_model_without_a_batch_axis_does_not_load(tmp_path, model, cause):
    with pytest.raises(InvalidArgument, match=cause):
        async with serving(store(tmp_path, "m", model, config=BATCHING)):
            pass


async def test_a_wrong_batch_axis_found_in_a_run_ends_batching(tmp_path, monkeypatch, caplog):
    async with serving(store(tmp_path, "m", TRANSPOSE, config=BATCHING), warm_up=False) as client:
        answers, runs = await queue_behind_a_run(client, monkeypatch, [(np.float32([[n]]), {}) for n in (1, 2)])
        assert "dynamic_batching" not in (await client.get("/v2/models/m/config")).json()
    assert (runs, list(map(data_of, answers))) == ([(2, 1), (1, 1), (1, 1)], [[1], [2]])
    assert "no longer batched" in caplog.text
