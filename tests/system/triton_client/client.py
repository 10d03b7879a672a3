"""Runs in tritonclient's environment, which has no onnx_gpu: `client.py PORT FOLDER`."""

import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

PORT, FOLDER = sys.argv[1], Path(sys.argv[2])
HEADERS = {"Authorization": f"Bearer {(FOLDER / 'token').read_text()}"}
client = triton.InferenceServerClient(f"127.0.0.1:{PORT}", network_timeout=1800)


def infer(model, feed, output_names, binary, **details):
    inputs = [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array, binary)
        for name, array in feed.items()
    ]
    outputs = [triton.InferRequestedOutput(name, binary) for name in output_names]
    return client.infer(model, inputs, outputs=outputs, headers=dict(HEADERS), **details)  # it writes in the headers


def refusal_of(call):
    try:
        call()
    except InferenceServerException as error:
        return error.status(), error.message()
    raise AssertionError("the server accepted it")


def check_real_model(name):
    feed, expected = (dict(np.load(FOLDER / f"{name}.{part}.npz")) for part in ("inputs", "outputs"))
    tolerance = float((FOLDER / f"{name}.tolerance").read_text())
    assert {each["name"] for each in client.get_model_metadata(name, headers=HEADERS)["inputs"]} == set(feed)
    for binary in True, False:
        result = infer(name, feed, expected, binary)
        for output, want in expected.items():
            assert ("data" not in result.get_output(output)) == binary
            np.testing.assert_allclose(result.as_numpy(output), want, rtol=tolerance, atol=tolerance, strict=True)
        gap = max(np.abs(result.as_numpy(output) - want).max() for output, want in expected.items())
        print(f"{name}, {'binary' if binary else 'JSON'}: within {gap:.1e} of onnxruntime", flush=True)


def check_strings():
    texts = np.array([["", "naïve 😀"], ["a\0b", '"\n\\']], object)
    assert infer("strings", {"x": texts}, ["y"], False).as_numpy("y").tolist() == texts.tolist()
    raw = np.array([[b"", "naïve 😀".encode()], [b"a\0", b"\xff\xfe"]], object)
    for compression in None, "gzip", "deflate":
        result = infer("strings", {"x": raw}, [], True, request_compression_algorithm=compression, request_id="7")
        assert result.as_numpy("y").tolist() == raw.tolist() and result.get_response()["id"] == "7"
    print("strings: the same came back, in JSON, binary and compressed", flush=True)


def check_bfloat16():
    x = np.array([[1.0078125, -3e30, 1e-30], [0, np.inf, -2.5]], ml_dtypes.bfloat16)
    result = infer("bfloat16", {"x": x}, [], True, model_version="1")
    for name, want in ("y", x), ("twice", x + x):
        got = result.as_numpy(name)
        assert (got.dtype, got.shape, got.tobytes()) == (want.dtype, want.shape, want.tobytes())
    print("bfloat16: the same bits came back", flush=True)


def check_management():
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("strings", "1")
    assert refusal_of(client.get_server_metadata)[0] == "401"
    assert "binary_tensor_data" in client.get_server_metadata(HEADERS)["extensions"]
    assert client.get_model_config("strings", headers=HEADERS)["max_batch_size"] == 8
    status, message = refusal_of(lambda: infer("strings", {"x": np.zeros((1, 1), np.float32)}, [], True))
    assert status == "400" and "'x'" in message and "BYTES" in message
    client.unload_model("strings", HEADERS)
    states = {each["name"]: each["state"] for each in client.get_model_repository_index(HEADERS)}
    assert not client.is_model_ready("strings") and (states["strings"], states["bfloat16"]) == ("UNAVAILABLE", "READY")
    client.load_model("strings", HEADERS)
    assert client.is_model_ready("strings")
    print("health, token, metadata, config, errors, index, unload and load: as the client expects", flush=True)


check_management()
check_strings()
check_bfloat16()
for path in sorted(FOLDER.glob("*.tolerance")):
    check_real_model(path.stem)
