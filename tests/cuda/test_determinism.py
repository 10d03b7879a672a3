"""With `use_deterministic_compute`, the bits of a result follow from the model and the feed."""

import numpy as np
import pytest

import onnx_gpu
from onnx_gpu.providers.cpu.threads import ThreadLimit, blas_threads
from onnx_gpu.providers.cuda.libraries import cublaslt_algorithms
from onnx_gpu.providers.cuda.libraries.caches import forget_setups
from tests.support import CPU, CUDA, assert_same, node_model, on_both_providers, open_session, parse_model, random_array

ATTENDING = parse_model(
    """g (float[b, s, 16] x) => (y, pooled) {
    q = MatMul (x, w)  k = Transpose <perm = [0, 2, 1]> (x)  scores = MatMul (q, k)  p = Softmax (scores)
    a = MatMul (p, x)  y = LayerNormalization (a, gain)  pooled = ReduceMean <axes = [1], keepdims = 0> (y) }""",
    opset=17,
    w=random_array((16, 16)) / 8,
    gain=random_array((16,)),
)
SELECTING = parse_model(
    """g (float[b, s, 16] x) => (y) {
    flat = Reshape (x, all)  positive = Greater (flat, zero)  kept = Compress (flat, positive)
    y = ReduceSum (kept) }""",
    all=[-1],
    zero=np.float32(0),
)


def deterministic(model, provider=CUDA, **provider_options):
    options = onnx_gpu.SessionOptions()
    options.use_deterministic_compute = True
    return onnx_gpu.InferenceSession(model, options, [(provider, provider_options)])


def bits(session, **feed):
    return [each.tobytes() for each in session.run(None, feed)]


def counts(session):
    return session.explain()["parts"][0]


@on_both_providers
@pytest.mark.parametrize("model", [ATTENDING, SELECTING], ids=["one segment", "two segments"])
def test_earlier_shapes_leave_no_trace(provider, model):
    def answers(history):
        session = deterministic(model, provider, **({"use_tf32": 0} if provider == CUDA else {}))
        for length in history:
            session.run(None, {"x": random_array((1, length, 16))})
        return session, [bits(session, x=random_array((1, length, 16))) for length in (20, 2, 1)]

    session, fresh = answers([])
    assert fresh == answers([127, 65, 31, 17, 7, 3, 2])[1]
    feed = {"x": random_array((1, 20, 16))}
    assert_same(session.run(None, feed), open_session(model, CPU).run(None, feed), rtol=1e-4, atol=1e-5)


@pytest.mark.cuda
def test_a_growing_cache_is_planned_once_for_each_doubling_and_replays_a_graph():
    model = parse_model(
        """g (float[1, past] cache, float[1, 1] new, float[1, total] mask, float[width] v) => (y, z) {
        z = Mul (v, w)
        all = Concat <axis = 1> (cache, new)  masked = Mul (all, mask)  y = ReduceSum (masked) }""",
        w=np.ones(160, np.float32),
    )
    session = deterministic(model)
    for total in range(32, 128):
        feed = {"cache": random_array((1, total - 1)), "new": random_array((1, 1)), "mask": random_array((1, total))}
        feed["v"] = random_array((160,))  # a dynamic axis that cannot change
        want = np.hstack([feed["cache"], feed["new"]]) @ feed["mask"].T
        assert_same(session.run(None, feed), [want, feed["v"]], atol=1e-4)
    assert counts(session)["lowerings"] <= 8 and 1 <= counts(session)["captures"] <= 8


@pytest.mark.cuda
def test_a_shape_whose_representative_does_not_fit_the_model_runs_and_a_wrong_one_fails():
    session = deterministic(parse_model("g (float[n] x) => (y) { y = Reshape (x, rows) }", rows=[-1, 3]))
    x = random_array((21,))
    assert_same(session.run(None, {"x": x}), [x.reshape(7, 3)])
    for length in 16, 22:
        with pytest.raises(onnx_gpu.Fail, match=rf"\[{length}\]"):
            session.run(None, {"x": random_array((length,))})


@pytest.mark.cuda
def test_a_library_gets_the_true_rows_and_its_heuristic_is_asked_for_them(monkeypatch):
    """Else another session's choice for a nearby size would be reused, or spare rows be added."""
    forget_setups()
    model = parse_model("g (float[n, 16] x) => (y) { y = MatMul (x, w) }", w=random_array((16, 16)))
    session, asked = deterministic(model), []
    describe = cublaslt_algorithms.address_alignments
    monkeypatch.setattr(cublaslt_algorithms, "address_alignments", lambda p: (asked.append(p.m), describe(p))[1])
    heuristic = cublaslt_algorithms.describe_preference
    monkeypatch.setattr(cublaslt_algorithms, "describe_preference", lambda *a: (asked.append("new"), heuristic(*a))[1])
    for rows in range(33, 48, 2):
        session.run(None, {"x": random_array((rows, 16))})
        assert asked[-2:] == [rows, "new"]


@pytest.mark.cuda
@pytest.mark.parametrize("reduction", ["add", "mul"])
def test_a_scatter_combines_repeats_in_their_order(reduction):
    places = np.random.default_rng(0).integers(0, 5, (3000, 1))
    data, updates = random_array((6, 3)), 1 + random_array((3000, 3)) / 64
    want = data.copy()
    (np.add if reduction == "add" else np.multiply).at(want, places[:, 0], updates)
    model, feed = node_model("ScatterND", [data, places, updates], reduction=reduction)
    session = deterministic(model)
    assert bits(session, **feed) == [want.tobytes()]
    assert any("in_order" in launch["name"] for launch in counts(session)["launches"])


@pytest.mark.cuda
def test_an_overflow_of_float16_does_not_change_later_runs():
    model = parse_model("g (float[8, 128] x) => (y) { y = MatMul (x, w) }", w=random_array((128, 128)))
    session, x = deterministic(model, precision="fp16", use_tf32=0), random_array((8, 128))
    before = bits(session, x=x)
    with pytest.warns(onnx_gpu.FallbackWarning, match="repeated in float32"):
        assert np.isfinite(session.run(None, {"x": x * 1e6})[0]).all()
    assert bits(session, x=x) == before


def test_another_session_cannot_add_threads_to_a_run_on_the_cpu():
    before = blas_threads()
    with ThreadLimit(0, is_deterministic=True), ThreadLimit(2):
        assert set(blas_threads()) <= {1}
    assert blas_threads() == before
