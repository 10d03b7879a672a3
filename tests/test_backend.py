"""`onnx_gpu.backend`, as ONNX's tools call it."""

import numpy as np
import pytest
from onnx import helper

from onnx_gpu import InferenceSession, InvalidArgument, backend, get_device
from tests.support import CPU, parse_model

on_both_devices = pytest.mark.parametrize("device", ["CPU", pytest.param("CUDA", marks=pytest.mark.cuda)])

MODEL = parse_model("g (float[2] a, float[2] b) => (total, difference) { total = Add (a, b)  difference = Sub (a, b) }")
A, B = np.float32([3, 4]), np.float32([1, 2])


@on_both_devices
def test_a_prepared_model_takes_a_list_or_a_mapping_and_names_its_results(device):
    assert backend.supports_device(device) and backend.is_compatible(MODEL, device)
    prepared = backend.prepare(MODEL, device, intra_op_num_threads=1)
    assert [each.tolist() for each in prepared.run([A, B])] == [[4, 6], [2, 2]]
    assert prepared.run({"b": A, "a": B})["difference"].tolist() == [-2, -2]
    assert backend.run_model(MODEL, [A, B], device).total.tolist() == [4, 6]


@on_both_devices
def test_a_node_runs_in_the_opset_asked_for(device):
    node, x = helper.make_node("Softmax", ["x"], ["y"]), np.zeros((1, 2, 4), np.float32)
    assert backend.run_node(node, [x], device)[0].max() == 1 / 4
    assert backend.run_node(node, [x], device, opset_version=11)[0].max() == 1 / 8


def test_a_session_or_a_prepared_model_stands_for_a_model():
    for model in InferenceSession(MODEL, providers=[CPU]), backend.prepare(MODEL):
        assert backend.run(model, [A, B]).total.tolist() == [4, 6]


@pytest.mark.cuda
def test_the_device_may_be_what_get_device_gives():
    assert get_device() == "GPU" and backend.supports_device("GPU")
    assert backend.run(MODEL, [A, B], "GPU").total.tolist() == [4, 6]


def test_what_cannot_run_is_said_so():
    assert not backend.supports_device("TPU") and not backend.supports_device("CUDA:99")
    assert not backend.is_compatible(parse_model("g (float x) => (y) { y = Nothing (x) }"))
    with pytest.raises(InvalidArgument, match="1 inputs came, but the model has 2"):
        backend.run_model(MODEL, [A])


@pytest.mark.parametrize("values", [[2**63 + 1, 1], [[2**53 + 1], [-1]], ["a", "b\0"], [0.5, 1]], ids=repr)
def test_a_list_reaches_a_node_unchanged(values):
    assert backend.run_node(helper.make_node("Identity", ["x"], ["y"]), [values])[0].tolist() == values


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([2**63, -1], "such as -1"),
        ([2**64], f"such as {2**64}"),
        (["a", 1], "1 is no string"),
        (["a", None], "None is"),
    ],
)
def test_a_list_that_has_no_type_is_refused(values, message):
    with pytest.raises(InvalidArgument, match=f"'x' has .*{message}"):
        backend.run_node(helper.make_node("Identity", ["x"], ["y"]), [values])
