"""The Ray adapters. A replica's GPU is the emulator, on any machine."""

import ipaddress
import json
import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import onnx
import psutil
import pytest

from onnx_gpu.errors import InvalidArgument
from tests.emulator import installed
from tests.support import assert_same, parse_model, random_array
from tests.system.ray_check.local_ray import EMULATED, GPUS, local_ray

WEIGHTS = random_array((4, 3))
MODEL = parse_model(
    "g (float[n, 4] x) => (float[n, 3] y, float total) {p = MatMul(x, w) y = Tanh(p) total = ReduceSum<keepdims=0>(x)}",
    w=WEIGHTS,
)


def expected(x):
    return np.tanh(x @ WEIGHTS)


@pytest.fixture(scope="module")
def ray():
    with local_ray():
        import ray.data
        import ray.serve

        yield ray
        ray.serve.shutdown()


@pytest.fixture(scope="module")
def adapters(ray):
    import onnx_gpu.ray

    return onnx_gpu.ray


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository") / "dense" / "1"
    folder.mkdir(parents=True)
    onnx.save(MODEL, folder / "model.onnx")
    return folder / "model.onnx"


@pytest.fixture(scope="module")
def client(ray):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    ray.serve.start(http_options={"host": "127.0.0.1", "port": port})
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120) as client:
        yield client


@pytest.fixture
def deploy(ray, adapters, client, model_file):
    def deploy(path=model_file.parents[2], route_prefix="/", **arguments):
        ray.serve.run(adapters.build_application(path, **arguments), route_prefix=route_prefix)

    yield deploy
    ray.serve.delete("default")


def infer(client, seed, path="/v2/models/dense/infer", **headers):
    """The response, whose numbers are checked if it has any."""
    x = random_array((2, 4), seed=seed)
    tensor = {"name": "x", "datatype": "FP32", "shape": x.shape, "data": x.tolist()}
    response = client.post(path, json={"inputs": [tensor], "outputs": [{"name": "y"}]}, headers=headers)
    if response.is_success:
        (y,) = response.json()["outputs"]
        assert_same(np.array(y["data"], np.float32).reshape(y["shape"]), expected(x), atol=1e-5)
    return response


def replicas(ray):
    """The actors of the replicas that are running, by process id."""
    (application,) = ray.serve.context._get_global_client().get_serve_details()["applications"].values()
    running = [each for each in application["deployments"]["onnx_gpu"]["replicas"] if each["state"] == "RUNNING"]
    return {each["pid"]: each["actor_name"] for each in running}


def call_inside(ray, actor_name, function):
    return ray.get(ray.get_actor(actor_name, "serve").__ray_call__.remote(lambda actor: function()))


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def wait_for_replacement(ray, pid, count):
    wait_until(lambda: pid not in (running := replicas(ray)) and len(running) == count)


def test_the_public_names(adapters):
    assert adapters.__all__ == ["Predictor", "build_application"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"model_control": True}, "not model_control"),
        ({"gpus": (0, 1)}, "not gpus"),
        ({"provider": "auto"}, "'cuda' or 'cpu'"),
        ({"replicas": 0}, "from 1"),
        ({"replicas": 2, "deployment_options": {"num_replicas": 3}}, "or else"),
        ({"cuda_options": {"device_id": 1}}, "Ray gives each actor its GPU"),
        ({"provider": "cpu", "cuda_options": {"use_tf32": 0}}, "for the CUDA provider"),
    ],
)
def test_arguments_that_cannot_work_are_refused_at_once(adapters, arguments, cause):
    with pytest.raises(InvalidArgument, match=cause):
        adapters.build_application("models", **arguments)


def test_it_speaks_the_protocol_under_a_prefix_and_refuses_what_would_reach_one_replica(deploy, client):
    deploy(provider="cpu", route_prefix="/onnx", token="secret", max_body_bytes=10_000)
    token, path = {"Authorization": "Bearer secret"}, "/onnx/v2/models/dense/infer"
    assert client.get("/onnx/v2/health/ready").is_success
    assert client.get("/onnx/v2/models/dense", headers=token).json()["inputs"][0]["shape"] == [-1, 4]
    assert infer(client, 0, path).status_code == 401
    assert infer(client, 0, path, **token).is_success
    assert client.post(path, content=b"{", headers=token).status_code == 400
    assert client.post(path, content=b" " * 20_000, headers=token).status_code == 413

    x = random_array((5, 4))
    tensor = {"name": "x", "datatype": "FP32", "shape": x.shape, "parameters": {"binary_data_size": x.nbytes}}
    header = json.dumps({"inputs": [tensor], "outputs": [{"name": "y", "parameters": {"binary_data": True}}]}).encode()
    length = "Inference-Header-Content-Length"
    response = client.post(path, content=header + x.tobytes(), headers={**token, length: str(len(header))})
    y = np.frombuffer(response.raise_for_status().content, np.float32, offset=int(response.headers[length]))
    assert_same(y.reshape(5, 3), expected(x), atol=1e-5)

    for action in "load", "unload":
        response = client.post(f"/onnx/v2/repository/models/dense/{action}", headers=token)
        assert response.status_code == 403 and "only one replica" in response.json()["error"]
    assert client.get("/onnx/metrics", headers=token).status_code == 404
    assert infer(client, 1, path, **token).is_success


def test_a_killed_replica_is_replaced_and_no_answer_is_wrong_meanwhile(ray, deploy, client):
    deploy(provider="cpu", replicas=2)
    callers, answers, done = 4, [], threading.Event()

    def keep_asking(seed):
        while not done.wait(0.02):
            answers.append(infer(client, seed := seed + callers).status_code)

    with ThreadPoolExecutor(callers) as pool:
        asking = [pool.submit(keep_asking, seed) for seed in range(callers)]
        try:
            wait_until(lambda: len(answers) > 40)
            victim = min(replicas(ray))
            os.kill(victim, signal.SIGKILL)
            wait_for_replacement(ray, victim, count=2)
        finally:
            done.set()
        for each in asking:
            each.result()
    failed = [status for status in answers if status != 200]
    print(f"{len(failed)} of {len(answers)} requests failed: {failed}")
    # Ray does not repeat a request that was on the replica, and a caller has only one at a time.
    assert len(failed) <= callers and all(status >= 500 for status in failed)
    assert all(infer(client, seed).is_success for seed in range(20))


def test_each_gpu_gets_a_replica_and_one_whose_gpu_fails_is_replaced(ray, deploy, client):
    deploy(cuda_options={"use_tf32": 0}, deployment_options={"ray_actor_options": {"runtime_env": EMULATED}})
    actors = replicas(ray)
    visible = [call_inside(ray, name, lambda: os.environ["CUDA_VISIBLE_DEVICES"]) for name in actors.values()]
    assert sorted(visible) == [str(gpu) for gpu in range(GPUS)]

    def launches():
        return np.array([call_inside(ray, name, lambda: installed().launches) for name in actors.values()])

    after_warm_up = launches()
    assert all(infer(client, seed).is_success for seed in range(40))
    assert (launches() > after_warm_up).all()

    victim = min(actors)
    call_inside(ray, actors[victim], lambda: installed().poison_context())
    wait_until(lambda: infer(client, 0).status_code == 503)
    wait_for_replacement(ray, victim, count=GPUS)
    assert all(infer(client, seed).is_success for seed in range(20))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"path": "/no/such/models", "provider": "cpu"}, "no file or folder /no/such/models"),
        ({"deployment_options": {"ray_actor_options": {"num_gpus": 0}}}, "Ray gave this actor no GPU"),
    ],
    ids=["no models", "no GPU"],
)
def test_a_replica_that_cannot_start_says_why(ray, deploy, arguments, cause):
    options = {"max_constructor_retry_count": 1, **arguments.get("deployment_options", {})}
    with pytest.raises(RuntimeError, match="Deploying application default failed"):
        deploy(**arguments | {"replicas": 1, "deployment_options": options})
    assert cause in ray.serve.status().applications["default"].deployments["onnx_gpu"].message


@pytest.mark.parametrize(
    ("choice", "resources"),
    [({"provider": "cpu"}, {}), ({"cuda_options": {"use_tf32": 0}}, {"num_gpus": 1, "runtime_env": EMULATED})],
    ids=["cpu", "cuda"],
)
def test_a_dataset_gains_the_outputs_and_keeps_its_columns(ray, adapters, model_file, choice, resources):
    x = random_array((100, 4))
    dataset = ray.data.from_items([{"id": f"row {row}", "x": x[row]} for row in range(len(x))], override_num_blocks=4)
    predicted = dataset.map_batches(
        adapters.Predictor,
        fn_constructor_args=[model_file],
        fn_constructor_kwargs={"output_names": ["y"], **choice},
        batch_size=16,
        compute=ray.data.ActorPoolStrategy(size=2),
        **resources,
    )
    rows = {row["id"]: row for row in predicted.take_all()}
    assert len(rows) == len(x) and rows["row 0"].keys() == {"id", "x", "y"}
    assert_same(np.stack([rows[f"row {row}"]["y"] for row in range(len(x))]), expected(x), atol=1e-5)


@pytest.mark.parametrize(
    ("output_names", "batch", "cause"),
    [
        (None, {"x": np.ones((2, 4), np.float32)}, r"'total' has shape \[\] for a batch of 2 rows"),
        (["y"], {"x": np.ones((2, 4), np.float32), "y": np.ones(2)}, "would overwrite"),
        (["y"], {"features": np.ones((2, 4), np.float32)}, "'x'"),
        (["y"], {"x": np.ones((2, 4))}, "double|float64"),
        (["z"], {}, "some of"),
    ],
)
def test_a_batch_that_does_not_fit_the_model_is_refused(adapters, model_file, output_names, batch, cause):
    with pytest.raises(InvalidArgument, match=cause):
        adapters.Predictor(model_file, provider="cpu", output_names=output_names)(batch)


def test_ray_has_no_socket_but_on_loopback(client):
    ours = {process.pid for process in psutil.Process().children(recursive=True)}
    sockets = [each for each in psutil.net_connections() if each.pid in ours]
    hosts = {ipaddress.ip_address(end.ip) for each in sockets for end in (each.laddr, each.raddr) if end}
    assert hosts and [host for host in hosts if not (getattr(host, "ipv4_mapped", None) or host).is_loopback] == []
