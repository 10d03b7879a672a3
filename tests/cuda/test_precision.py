"""The `precision` option: products run in 16 bits, and what 16 bits would ruin does not."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

import onnx_gpu
from onnx_gpu.device.device import get_device
from onnx_gpu.errors import FallbackWarning, InvalidArgument
from onnx_gpu.providers.cuda.running import resources
from tests.operators.onnxruntime_oracle import random_codes
from tests.support import BFLOAT16, CPU, CUDA, assert_same, node_model, open_session, parse_model, random_array

pytestmark = pytest.mark.cuda

NARROW_TYPES = {"fp16": np.dtype(np.float16), "bf16": BFLOAT16}
LOWEST = np.finfo(np.float32).min


@pytest.fixture(params=NARROW_TYPES)
def precision(request, gpu):
    if request.param == "bf16" and get_device(0).properties.architecture < 80:
        pytest.skip("this GPU has no bfloat16")
    return request.param


def weights(*shape, seed=0):
    """Scaled so that a product's result is about as large as its operand."""
    inner = shape[0] if len(shape) == 2 else np.prod(shape[1:])
    return random_array(shape, seed=seed) / np.float32(np.sqrt(inner))


def run_mixed(model, feed, precision, roundings=4):
    """Holds each output to float32 on the CPU, within some roundings of its largest element. Returns how it ran."""
    session = open_session(model, CUDA, precision=precision)
    unit = float(ml_dtypes.finfo(NARROW_TYPES[precision]).eps) / 2
    for got, want in zip(session.run(None, feed), open_session(model, CPU).run(None, feed), strict=True):
        assert np.isfinite(want).all()
        assert_same(got, want, rtol=0, atol=max(roundings * unit, 1e-5) * abs(want).max())
    return session.explain()["parts"][0]


def run_float32(model, feed):
    return open_session(model, CUDA).explain(feed)["parts"][0]


def weight_bytes_read(part):
    return sum(region["bytes"] for each in part["launches"] for region in each["reads"] if region["kind"] == "weight")


PRODUCT = parse_model("g (float[8, 128] x) => (float[8, 128] y) { y = MatMul(x, w) }", w=weights(128, 128))


@pytest.mark.parametrize(("given", "reported"), [({}, "fp32"), ({"precision": "FP16"}, "fp16")])
def test_the_option_is_reported_and_can_be_fed_back(given, reported):
    options = open_session(PRODUCT, CUDA, **given).get_provider_options()[CUDA]
    assert options["precision"] == reported
    assert open_session(PRODUCT, CUDA, **options).get_provider_options()[CUDA] == options


@pytest.mark.parametrize("value", ["half", 16, ""])
def test_a_wrong_value(value):
    with pytest.raises(InvalidArgument, match="precision must be one of fp32, fp16, bf16"):
        open_session(PRODUCT, CUDA, precision=value)


def test_bfloat16_on_a_card_without_it(monkeypatch, gpu):
    class OldDevice:
        arena = get_device(0).arena
        properties = dataclasses.replace(get_device(0).properties, architecture=75)

    monkeypatch.setattr(resources, "get_device", lambda _: OldDevice)
    with pytest.raises(InvalidArgument, match=r"needs compute capability 8\.0, and GPU 0 has 7\.5; use fp16"):
        open_session(PRODUCT, CUDA, precision="bf16")


def test_a_product_is_that_of_the_rounded_operands(precision):
    dtype, x = NARROW_TYPES[precision], random_array((8, 128))
    session = open_session(PRODUCT, CUDA, precision=precision)
    (got,) = session.run(None, {"x": x})
    want = x.astype(dtype).astype(np.float64) @ weights(128, 128).astype(dtype).astype(np.float64)
    assert_same(got, want.astype(np.float32), rtol=float(ml_dtypes.finfo(dtype).eps) / 2, atol=1e-6)
    assert (got.astype(dtype).astype(np.float32) == got).all()
    assert session.explain()["parts"][0]["memory"]["weight_bytes"] == 128 * 128 * 2


def test_an_output_is_written_to_the_callers_tensor():
    session, x = open_session(PRODUCT, CUDA, precision="fp16"), random_array((8, 128))
    target = onnx_gpu.DeviceTensor.empty((8, 128), np.float32)
    session.run(None, {"x": x}, out={"y": target})
    assert_same(target.numpy(), session.run(None, {"x": x})[0], rtol=0, atol=0)


def test_convolutions_keep_their_epilogues_and_store_half_as_much(precision):
    model = parse_model(
        """g (float[1, 16, 8, 8] x) => (float[1, 16, 16, 16] y) {
            a = Conv<pads = [1, 1, 1, 1]>(x, w1, bias)  b = Relu(a)
            c = Conv<pads = [1, 1, 1, 1]>(b, w2, bias)  d = Add(c, b)  e = Relu(d)
            gate = Sigmoid(e)  f = Mul(e, gate)  y = ConvTranspose<strides = [2, 2]>(f, w3)
        }""",
        w1=weights(16, 16, 3, 3),
        w2=weights(16, 16, 3, 3, seed=1),
        w3=weights(16, 16, 2, 2),
        bias=random_array((16,)),
    )
    feed = {"x": random_array((1, 16, 8, 8))}
    mixed, plain = run_mixed(model, feed, precision), run_float32(model, feed)
    assert 2 * weight_bytes_read(mixed) == weight_bytes_read(plain)
    assert [launch["name"] for launch in mixed["launches"]] == [launch["name"] for launch in plain["launches"]]
    for narrow, wide in zip(mixed["launches"][:-1], plain["launches"][:-1], strict=True):
        assert [2 * region["bytes"] for region in narrow["writes"]] == [region["bytes"] for region in wide["writes"]]


def attention_block(masking, **constants):
    return parse_model(
        f"""g (float[2, 8, 128] x, int64[2, 1, 1, 8] mask) => (float[2, 8, 128] y) {{
            q0 = MatMul(x, wq)  q1 = Add(q0, bias)  q2 = Reshape(q1, split)  q = Transpose<perm = [0, 2, 1, 3]>(q2)
            k0 = MatMul(x, wk)  k1 = Add(k0, bias)  k2 = Reshape(k1, split)  k = Transpose<perm = [0, 2, 3, 1]>(k2)
            v0 = MatMul(x, wv)  v1 = Add(v0, bias)  v2 = Reshape(v1, split)  v = Transpose<perm = [0, 2, 1, 3]>(v2)
            scaled = Mul(q, scale)  scores = MatMul(scaled, k)
            {masking}
            heads = MatMul(p, v)  turned = Transpose<perm = [0, 2, 1, 3]>(heads)  merged = Reshape(turned, merge)
            update = MatMul(merged, wo)  y = Add(x, update)
        }}""",
        **{name: weights(128, 128, seed=seed) for seed, name in enumerate(["wq", "wk", "wv", "wo"])},
        bias=random_array((128,)),
        split=np.int64([2, 8, 2, 64]),
        merge=np.int64([2, 8, 128]),
        scale=np.float32(1 / 8),
        one=np.float32(1),
        zero=np.float32(0),
        **constants,
    )


@pytest.mark.parametrize(
    ("masking", "hidden"),
    [
        ("m = Cast<to = 1>(mask)  n = Sub(one, m)  b = Mul(n, hidden)  s = Add(scores, b)  p = Softmax(s)", LOWEST),
        ("m = Cast<to = 9>(mask)  s = Where(m, scores, hidden)  p = Softmax(s)", -1e9),
        (
            "m = Cast<to = 9>(mask)  b = Where(m, zero, hidden)  s = Add(scores, b)  r = Softmax(s)"
            "  n = IsNaN(r)  p = Where(n, zero, r)",
            -np.inf,
        ),
    ],
    ids=["lowest", "large", "infinite"],
)
def test_masks_and_rows_that_are_wholly_masked(precision, masking, hidden):
    model = attention_block(masking, hidden=np.float32(hidden))
    feed = {"x": random_array((2, 8, 128)), "mask": np.int64([[1] * 5 + [0] * 3, [0] * 8]).reshape(2, 1, 1, 8)}
    mixed = run_mixed(model, feed, precision)
    # The input's cast, the three projections, the attention, the last projection, and the residual.
    assert len(mixed["launches"]) == 5
    assert mixed["memory"]["weight_bytes"] < 4 * 128 * 128 * 2 + 2048


def test_scores_beyond_float16():
    model = parse_model(
        """g (float[1, 2, 8, 64] q, float[1, 2, 64, 8] k, float[1, 2, 8, 64] v) => (float[1, 2, 8, 64] y) {
            scores = MatMul(q, k)  scaled = Div(scores, divisor)  p = Softmax(scaled)  y = MatMul(p, v)
        }""",
        divisor=np.float32(1e5),
    )
    q, k, v = (
        random_array(shape, seed=seed) for seed, shape in enumerate([(1, 2, 8, 64), (1, 2, 64, 8), (1, 2, 8, 64)])
    )
    assert abs(100 * q @ (100 * k)).max() > np.finfo(np.float16).max
    run_mixed(model, {"q": 100 * q, "k": 100 * k, "v": v}, "fp16")


def test_the_attention_operator_takes_its_mask_in_float32(precision):
    q, k, v = (random_array((1, 2, 8, 64), seed=seed) for seed in range(3))
    mask = np.where(np.tri(8, k=-1), np.float32(0), np.float32(-1e30))  # hides every key of the first query
    model, feed = node_model("Attention", [q, k, v, mask], opset=23)
    (launch,) = (each for each in run_mixed(model, feed, precision)["launches"] if "attention" in each["name"])
    assert [region["bytes"] for region in launch["reads"] if region["kind"] == "activation"] == [2 * k.size, 2 * v.size]
    assert {"kind": "external", "bytes": mask.nbytes} in launch["reads"]


def test_a_norm_whose_squares_overflow_float16(precision):
    model = parse_model(
        """g (float[8, 128] x) => (float[8, 128] y) {
            h = MatMul(x, w)  squares = Mul(h, h)  mean = ReduceMean(squares, axes)  root = Sqrt(mean)
            normal = Div(h, root)  y = MatMul(normal, w)
        }""",
        w=weights(128, 128),
        axes=np.int64([-1]),
    )
    mixed = run_mixed(model, {"x": 2000 * random_array((8, 128))}, precision)
    assert mixed["memory"]["weight_bytes"] == 128 * 128 * 2


def test_the_residual_stream_keeps_small_updates(precision):
    model = parse_model(
        """g (float[8, 128] x) => (float[8, 128] y) {
            large = MatMul(x, w)  small = MatMul(x, tiny)  sum = Add(large, small)  y = Sub(sum, large)
        }""",
        w=1000 * weights(128, 128),
        tiny=weights(128, 128, seed=1),
    )
    run_mixed(model, {"x": random_array((8, 128))}, precision)


@pytest.mark.parametrize(
    ("positions", "graph"),
    [
        (np.int64, "(int64[8, 2] p) => (float[8, 16] y) { f = Cast<to = 1>(p)  y = MatMul(f, w) }"),
        (np.float32, "(float[8, 2] p) => (float[8, 16] y) { angles = MatMul(p, w)  y = Cos(angles) }"),
        (np.float32, "(float[8, 2] p) => (int64[8, 16] y) { f = MatMul(p, w)  r = Floor(f)  y = Cast<to = 7>(r) }"),
    ],
    ids=["from_integers", "angles", "to_integers"],
)
def test_positions_past_2048(precision, positions, graph):
    model = parse_model(f"g {graph}", w=np.stack([2.0 ** -np.arange(16), np.zeros(16)]).astype(np.float32))
    run_mixed(model, {"p": np.arange(4095, 4111, dtype=positions).reshape(8, 2)}, precision, roundings=0)


def test_floats_that_decide_a_shape():
    model = parse_model(
        """g (float[1, 32] x) => (float[n] y) {
            product = MatMul(x, w)  length = Squeeze(product)  y = Range(zero, length, one)
        }""",
        w=np.ones((32, 1), np.float32),
        zero=np.float32(0),
        one=np.float32(1),
    )
    run_mixed(model, {"x": np.float32([[2049] + [0] * 31])}, "fp16", roundings=0)


def test_a_sum_of_many_terms(precision):
    model = parse_model(
        """g (float[4096, 16] x) => (float[1, 16] y) {
            h = MatMul(x, w)  terms = Relu(h)  total = ReduceSum(terms, axes)  y = MatMul(total, w)
        }""",
        w=weights(16, 16),
        axes=np.int64([0]),
    )
    run_mixed(model, {"x": 100 * random_array((4096, 16))}, precision)


@pytest.mark.parametrize("scale", [1e6, 1e-7])
def test_weights_beyond_float16_keep_their_node_in_float32(scale):
    model = parse_model(
        "g (float[8, 128] x) => (float[8, 128] y) { y = MatMul(x, w) }", w=np.float32(scale) * weights(128, 128)
    )
    run_mixed(model, {"x": random_array((8, 128))}, "fp16", roundings=0)


def test_a_mask_that_reaches_a_product():
    model = parse_model(
        """g (float[8, 4, 16] x, bool[8, 4, 1] kept) => (float[8, 16] y) {
            masked = Where(kept, x, hidden)  pooled = ReduceMax<keepdims = 0>(masked, axes)  y = MatMul(pooled, w)
        }""",
        w=weights(16, 16),
        hidden=np.float32(-1e9),
        axes=np.int64([1]),
    )
    run_mixed(model, {"x": random_array((8, 4, 16)), "kept": np.zeros((8, 4, 1), bool)}, "fp16", roundings=0)


@pytest.mark.parametrize("dtype", [np.float64, np.int32])
def test_other_types_are_untouched(dtype):
    model, feed = node_model(
        "MatMul", [random_array((5, 20), dtype) * 999, random_array((20, 20), dtype)], constant=[1]
    )
    got, want = (open_session(model, CUDA, precision=each).run(None, feed) for each in ("fp16", "fp32"))
    assert_same(got, want, rtol=0, atol=0)


def test_packed_weights_take_16_bit_rows_and_scales(precision):
    inputs = [random_array((20, 64)), random_codes((32, 2, 16), np.uint8), random_array((32, 2)) / 64]
    attributes = {"K": 64, "N": 32, "block_size": 32, "domain": "com.microsoft", "opset": 1}
    model, feed = node_model("MatMulNBits", inputs, constant=(1, 2), **attributes)
    assert weight_bytes_read(run_mixed(model, feed, precision)) == inputs[1].nbytes + inputs[2].nbytes // 2


def test_subgraphs_share_one_16_bit_upload():
    model = parse_model(
        """g (float[8, 128] x, int64 count, float[16] flags) => (float[8, 128] y) {
            first = MatMul(x, w)
            looped = Loop(count, , first) <
                body = body (int64 i, bool go, float[8, 128] state) => (bool on, float[8, 128] next) {
                    on = Identity(go)  product = MatMul(state, w)  next = Add(product, first)
                }
            >
            peak = ReduceMax<keepdims = 0>(flags)  is_set = Cast<to = 9>(peak)
            y = If(is_set) <
                then_branch = yes () => (float[8, 128] a) { a = MatMul(looped, w) },
                else_branch = no () => (float[8, 128] b) { b = Neg(looped) }
            >
        }""",
        w=weights(128, 128),
    )
    for flag in (0, 1):
        feed = {"x": random_array((8, 128)), "count": np.array(2), "flags": np.full(16, flag, np.float32)}
        assert run_mixed(model, feed, "fp16", roundings=8)["memory"]["weight_bytes"] == 128 * 128 * 2


def test_a_weight_of_a_later_segment_is_not_copied_in_each_run():
    model = parse_model(
        """g (float[8, 128] x, bool[8] kept) => (float[n, 128] y) {
            rows = Compress<axis = 0>(x, kept)  y = MatMul(rows, w)
        }""",
        w=weights(128, 128),
    )
    mixed = run_mixed(model, {"x": random_array((8, 128)), "kept": np.arange(8) > 1}, "fp16")
    assert mixed["segments"] == 2 and mixed["memory"]["weight_bytes"] == 128 * 128 * 2
    assert max(region["bytes"] for launch in mixed["launches"] for region in launch["writes"]) < 128 * 128


def test_nodes_on_the_cpu_see_float32():
    model = parse_model(
        """g (float[8, 128] x) => (float[8, 128] y) {
            h = MatMul(x, w)  text = Cast<to = 8>(h)  parsed = Cast<to = 1>(text)  sum = Add(parsed, h)
            y = MatMul(sum, w)
        }""",
        w=weights(128, 128),
    )
    with pytest.warns(FallbackWarning, match="2 of 5 nodes run on the CPU"):
        session = onnx_gpu.InferenceSession(model, providers=[(CUDA, {"precision": "fp16"})])
    feed = {"x": random_array((8, 128))}
    assert_same(session.run(None, feed), open_session(model, CPU).run(None, feed), rtol=0, atol=0.02)
    assert [part["provider"] for part in session.explain()["parts"]] == [CUDA, CPU, CUDA]


@pytest.mark.parametrize("is_post_norm", [True, False])
def test_only_a_pre_norm_models_residual_is_stored_in_float32(is_post_norm):
    residual = "n" if is_post_norm else "s"
    layers = " ".join(
        f"n{at} = LayerNormalization(s{at}, gain)  p{at} = MatMul(n{at}, w)  s{at + 1} = Add({residual}{at}, p{at})"
        for at in range(4)
    )
    text = f"g (float[9, 136] s0) => (y) {{ {layers}  y = LayerNormalization(s4, gain) }}"
    model = parse_model(text, w=weights(136, 136), gain=random_array((136,)))
    norm = run_mixed(model, {"s0": random_array((9, 136))}, "fp16")["launches"][4]
    assert sorted(each["bytes"] // (9 * 136) for each in norm["writes"] if each["bytes"] >= 9 * 136) == (
        [2] if is_post_norm else [2, 4]
    )


def test_a_residual_that_no_norm_gave_is_not_rounded_for_its_sum():
    nodes = "h = Neg(x)  p = MatMul(h, w)  s = Add(h, p)  y = LayerNormalization(s, gain)"
    constants = {"w": random_array((256, 256)) * np.float32(2e-5), "gain": np.ones(256, np.float32)}
    model = parse_model(f"g (float[64, 256] x) => (y) {{ {nodes} }}", **constants)
    feed, session = {"x": random_array((64, 256)) + 1000}, open_session(model, CUDA, precision="fp16")
    assert_same(session.run(None, feed), open_session(model, CPU).run(None, feed), rtol=0, atol=5e-3)
