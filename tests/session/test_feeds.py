"""What `run` accepts, and what it says of a wrong feed."""

from collections import UserDict

import numpy as np
import pytest

from onnx_gpu import InvalidArgument
from tests.support import CPU, assert_same, on_both_providers, open_session, parse_model

MODEL = parse_model(
    """g (float[batch, 2] x, int64[batch] ids) => (float[batch, 2] y, int64[batch] next) {
        y = Neg (x)  next = Add (ids, one)
    }""",
    one=1,
)
X, IDS = np.float32([[1, 2], [3, 4]]), np.int64([5, 6])


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({"x": X}, r"lacks 'ids' \(tensor\(int64\).* it has \['x'\]"),
        ({"x": X, "id": IDS}, r"lacks 'ids' .* it has \['x', 'id'\]"),
        ({"x": X, "ids": IDS, "extra": X}, r"no input 'extra'; its inputs are \['x', 'ids'\]"),
        ({"x": X.astype(np.float64), "ids": IDS}, r"'x' has element type float64 .* wants tensor\(float\)"),
        ({"x": X, "ids": IDS.astype(np.int32)}, r"'ids' has element type int32 .* wants tensor\(int64\)"),
        ({"x": X[0], "ids": IDS}, r"'x' has rank 1 \(shape \[2\]\), but the model wants rank 2.*\['batch', 2\]"),
        ({"x": X[:, :1], "ids": IDS}, r"'x' has size 1 on axis 1 .* wants 2"),
        ({"x": None, "ids": IDS}, "'x' is None"),
        ({"x": {}, "ids": IDS}, "'x' is a dict"),
        ({"x": [[1, 2], [3]], "ids": IDS}, "'x' has values that form no tensor"),
        ({"x": [["a", "b"]], "ids": IDS}, "'x' has values that form no tensor"),
        ({"x": [[1j, 2]], "ids": IDS}, "'x' has values that form no tensor"),
        ({"x": X, "ids": [1.7, 2]}, "'ids' has values that int64 cannot hold"),
    ],
)
def test_a_wrong_feed_is_named_with_what_came_and_what_is_wanted(feed, message):
    with pytest.raises(InvalidArgument, match=message):
        open_session(MODEL, CPU).run(None, feed)


def test_a_missing_input_is_also_the_value_error_that_onnxruntime_raises():
    with pytest.raises(ValueError, match="lacks 'x'"):
        open_session(MODEL, CPU).run(["next"], {"ids": IDS})


@on_both_providers
@pytest.mark.parametrize(
    "x",
    [X.tolist(), list(X), np.asfortranarray(X), X.astype(">f4"), X.repeat(2, 1)[:, ::2], X[::-1].copy()[::-1]],
    ids=["lists", "rows", "fortran", "big-endian", "strided", "reversed"],
)
def test_any_form_of_the_same_numbers_gives_the_same_result(provider, x):
    assert_same(open_session(MODEL, provider).run(None, UserDict(x=x, ids=[5, 6])), [-X, IDS + 1])


@on_both_providers
def test_outputs_come_in_the_order_asked_for_and_are_fresh(provider):
    session = open_session(MODEL, provider)
    results = session.run(["next", "y", "next"], {"x": X, "ids": IDS})
    assert_same(results, [IDS + 1, -X, IDS + 1])
    results[0][:] = 0
    session.run([], {"x": X * 2, "ids": IDS * 2})
    assert_same(results[1:], [-X, IDS + 1])


@on_both_providers
def test_an_output_never_aliases_a_feed_or_a_weight(provider):
    model = parse_model("g (float[2, 2] x) => (y, z) { y = Transpose (x)  z = Identity (w) }", w=X)
    session, x = open_session(model, provider), X.copy()
    for result in session.run(None, {"x": x}):
        result[:] = 0
    assert_same(session.run(None, {"x": x}), [X.T, X])


def test_a_list_must_fit_even_a_four_bit_type():
    session = open_session(parse_model("g (int4[1] x) => (y) { y = Cast <to = 6> (x) }"), CPU)
    assert session.run(None, {"x": [-8]})[0] == -8
    with pytest.raises(InvalidArgument, match="int4 cannot hold"):
        session.run(None, {"x": [100]})


def test_wrong_output_names():
    session = open_session(MODEL, CPU)
    with pytest.raises(InvalidArgument, match=r"no output 'z'; its outputs are \['y', 'next'\]"):
        session.run(["z"], {"x": X, "ids": IDS})
    with pytest.raises(TypeError, match=r"write \['y'\]"):
        session.run("y", {"x": X, "ids": IDS})


@on_both_providers
def test_an_initializer_that_is_an_input_can_be_overridden_for_one_run(provider):
    model = parse_model("g (float[2] x, float[2] w) => (y) { n = Neg (w)  y = Mul (x, n) }", w=X[0])
    session = open_session(model, provider)
    assert [each.name for each in session.get_inputs() + session.get_overridable_initializers()] == ["x", "w"]
    for feed, want in ({}, [-3, -8]), ({"w": X[1]}, [-9, -16]), ({"w": -X[1]}, [9, 16]), ({}, [-3, -8]):
        assert session.run(None, {"x": X[1], **feed})[0].tolist() == want


def test_before_ir_4_an_initializer_is_no_input():
    model = parse_model("g (float[2] x, float[2] w) => (y) { y = Mul (x, w) }", opset=8, w=X[0])
    model.ir_version = 3
    with pytest.raises(InvalidArgument, match="no input 'w'"):
        open_session(model, CPU).run(None, {"x": X[0], "w": X[0]})


def test_device_outputs_need_a_gpu():
    with pytest.raises(InvalidArgument, match="need a session on a GPU"):
        open_session(MODEL, CPU).run(None, {"x": X, "ids": IDS}, device_outputs=True)
