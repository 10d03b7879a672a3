"""Padding never changes a result: infinities and NaN come out just where the CPU provider has them."""

import re

import numpy as np
import pytest

from tests.cuda.small_models import cuda_part, launch_names
from tests.cuda.test_convolution import CONV, GEMM, MAP, TF32_TOLERANCE, TOLERANCES, TYPE_NAMES, weights
from tests.support import BFLOAT16, CPU, CUDA, assert_same, open_session, parse_model, random_array

pytestmark = pytest.mark.cuda

tensor_core_types = pytest.mark.parametrize("dtype", [np.dtype(np.float32), np.dtype(np.float16), BFLOAT16], ids=str)
NOT_FINITE = [np.inf, -np.inf, np.nan]


def with_value(array, index, value):
    changed = array.copy()
    changed[index] = value
    return changed


def declared(name, arrays):
    seen = zip(*(array.shape for array in arrays), strict=True)
    sizes = [str(each[0]) if len(set(each)) == 1 else f"{name}{axis}" for axis, each in enumerate(seen)]
    return f"{TYPE_NAMES[arrays[0].dtype.name]}[{', '.join(sizes)}] {name}"


def check(body, feeds, **constants):
    """Holds a graph to the CPU provider for each feed. Gives the session, and the last result."""
    dtype = feeds[0]["x"].dtype
    inputs = ", ".join(declared(name, [feed[name] for feed in feeds]) for name in feeds[0])
    used = {name: array for name, array in constants.items() if re.search(rf"\b{name}\b", body)}
    model = parse_model(f"g ({inputs}) => (y) {{ {body} }}", opset=23, **used)
    session, oracle = open_session(model, CUDA, use_tf32=1), open_session(model, CPU, optimize=False)
    tolerance = TF32_TOLERANCE if dtype == np.float32 else TOLERANCES[dtype.name]
    for feed in feeds:
        (want,) = oracle.run(None, feed)
        assert_same(session.run(None, feed), [want], rtol=tolerance, atol=tolerance)
    assert not cuda_part(session)["fallbacks"]
    return session, want.astype(np.float64)


def positive(shape, dtype, seed=0):
    """Weights of one sign, so that an infinity stays one. Their sums are about 1."""
    return ((1 + abs(random_array(shape, seed=seed))) / (2 * np.prod(shape[1:]))).astype(dtype)


def filters(channels, dtype):
    shapes = {"stem": (channels, 3, 3, 3), "w": (channels, channels, 3, 3), "one": (channels, channels, 1, 1)}
    shapes |= {"tile": (channels, channels, 2, 2), "patch": (channels, 3, 2, 2), "up": (3, channels, 3, 3)}
    made = {name: positive(shape, dtype, seed) for seed, (name, shape) in enumerate(shapes.items())}
    return made | {"b": weights((channels,), dtype)}


def images(dtype, values=NOT_FINITE):
    x = random_array((1, 3, 10, 10), dtype)
    return [{"x": x}, *({"x": with_value(x, (0, 1, 2, 3), value)} for value in values)]


SAME = "<pads = [1, 1, 1, 1]>"
CHAINS = {
    "plain": ("p = Conv (x, stem, b)  y = Conv (p, w)", [CONV, CONV]),
    "pointwise": ("p = Conv (x, stem)  q = Conv (p, one, b)  y = Conv (q, one)", [CONV, GEMM, GEMM]),
    "transposed": ("p = ConvTranspose (x, up)  y = ConvTranspose (p, w)", [CONV, CONV]),
    "tiles": ("p = Conv <strides = [2, 2]> (x, patch)  y = ConvTranspose <strides = [2, 2]> (p, tile, b)", [GEMM] * 2),
    "residual": (
        f"p = Conv (x, stem)  q = Conv {SAME} (p, w, b)  s = Add (p, q)  y = Conv (s, one)",
        [CONV, CONV, GEMM],
    ),
    "residual from a kernel": (
        f"p = Conv (x, stem)  n = Neg (p)  q = Conv {SAME} (n, w)  s = Add (q, n)  y = Conv (s, one)",
        [CONV, MAP, CONV, GEMM],
    ),
}


@tensor_core_types
@pytest.mark.parametrize("channels", [3, 10])
@pytest.mark.parametrize(("body", "launches"), CHAINS.values(), ids=CHAINS)
def test_padded_channels_between_convolutions(body, launches, channels, dtype):
    session, _ = check(body, images(dtype), **filters(channels, dtype))
    assert launch_names(session) == [MAP, *launches, MAP]


@tensor_core_types
def test_an_infinity_that_relu_removes_leaves_no_trace(monkeypatch, dtype):
    monkeypatch.setattr(np, "fmax", np.maximum)  # so that the stand-in's ReLU hides no NaN, as a real one need not
    body = f"p = Conv {SAME} (x, stem)  r = Relu (p)  y = Conv {SAME} (r, w)"
    _, last = check(body, images(dtype, [np.inf, -np.inf]), **filters(6, dtype))
    assert np.isfinite(last).all()


@tensor_core_types
@pytest.mark.parametrize("value", [0, *NOT_FINITE])
@pytest.mark.parametrize("layer", ["stem", "one"])
def test_any_weight_of_a_copied_channel(layer, value, dtype):
    constants = filters(6, dtype)
    constants[layer][0, 0, 0, 0] = value
    session, _ = check("p = Conv (x, stem)  y = Conv (p, one)", images(dtype), **constants)
    assert launch_names(session) == [MAP, CONV, GEMM, MAP]


@pytest.mark.parametrize("steps", [1, 2, 3, 5])
@pytest.mark.parametrize("side", [1, 3])
def test_subnormal_weights_are_shared_exactly_or_not_at_all(side, steps):
    """Of three channels padded to eight, the first has three copies."""
    stem = with_value(np.zeros((3, 3, 1, 1), np.float16), 0, 1)
    w = with_value(np.zeros((3, 3, side, side), np.float16), (slice(None), 0, 0, 0), steps * 2.0**-24)
    text = f"g (float16[1, 3, {side}, {side}] x) => (y) {{ p = Conv (x, stem)  y = Conv (p, w) }}"
    session = open_session(parse_model(text, stem=stem, w=w), CUDA)
    (y,) = session.run(None, {"x": with_value(np.zeros((1, 3, side, side), np.float16), (0, 0, 0, 0), 2**15)})
    np.testing.assert_array_equal(y, steps * 2.0**-9)
    assert launch_names(session).count(MAP) == 2 + (side > 1 and steps < 3)

    w = with_value(positive(w.shape, np.float16), (slice(None), 0), steps * 2.0**-24)
    stem = positive(stem.shape, np.float16)
    _, last = check("p = Conv (x, stem)  y = Conv (p, w)", images(np.float16, [np.inf]), stem=stem, w=w)
    assert np.isinf(last).any()


@tensor_core_types
@pytest.mark.parametrize("given", ["stem", "w"])
def test_weights_that_are_inputs(given, dtype):
    constants = filters(6, dtype)
    inputs = {given: constants.pop(given)} | ({"b": constants.pop("b")} if given == "stem" else {})
    check("p = Conv (x, stem, b)  y = Conv (p, w)", [feed | inputs for feed in images(dtype)], **constants)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("operator", "w"),
    [
        (f"Conv {SAME}", (5, 3, 3, 3)),
        ("Conv <group = 3, pads = [1, 1, 1, 1]>", (3, 1, 3, 3)),
        ("ConvTranspose <strides = [2, 3], output_shape = [25, 33]>", (3, 5, 3, 3)),
    ],
    ids=["dense", "depthwise", "transposed"],
)
def test_an_infinite_weight_meets_only_the_models_own_padding(operator, w, dtype):
    w = with_value(positive(w, dtype), (0, 0, 0, 0), np.inf)
    _, last = check(f"y = {operator} (x, w)", images(dtype)[::-1], w=w)
    assert np.isinf(last).any() and np.isnan(last).any() == ("pads" in operator)


@tensor_core_types
def test_padded_and_joined_columns_of_products(dtype):
    body = """p = MatMul (x, first)  q = MatMul (x, second)  r = MatMul (p, third)  s = MatMul (q, fourth)
              y = Add (r, s)"""
    shapes = {"first": (9, 67), "second": (9, 5), "third": (67, 65), "fourth": (5, 65)}
    x = random_array((6, 9), dtype)
    feeds = [{"x": with_value(x, (2, 8), value)} for value in NOT_FINITE]
    session, _ = check(body, feeds, **{name: positive(shape, dtype) for name, shape in shapes.items()})
    assert launch_names(session).count(GEMM) == 3


@tensor_core_types
def test_the_last_span_of_a_matrix_vector_product(dtype):
    x, w = abs(random_array((1, 264), dtype)), with_value(positive((264, 264), dtype), (-1, -1), np.inf)
    feeds = [{"x": with_value(x, (0, at), value)} for at in (0, -1) for value in NOT_FINITE]
    session, _ = check("y = MatMul (x, w)", [*feeds, {"x": x}], w=w)
    assert "gemv_kernel" in launch_names(session)


def test_spare_rows_of_a_shared_bucket_reach_no_result():
    """Each run leaves NaN in rows that the next, shorter one has to spare."""
    lengths = [3, 4, 5, 6, 30, 29, 20, 9]
    feeds = [{"x": with_value(random_array((length, 8)), -1, np.nan)} for length in lengths]
    session, last = check("p = MatMul (x, w)  y = MatMul (p, w)", feeds, w=weights((8, 8)))
    assert np.isfinite(last[:-1]).all() and cuda_part(session)["captures"]


@tensor_core_types
@pytest.mark.parametrize(("queries", "keys"), [(19, 19), (1, 700)], ids=["whole", "split"])
def test_attention_with_heads_and_lengths_that_fill_no_tile(queries, keys, dtype):
    lengths = {"x": queries, "k": keys, "v": keys}
    feed = {name: abs(random_array((1, 2, n, 5), dtype, seed)) / 2 for seed, (name, n) in enumerate(lengths.items())}
    feed = {name: array.astype(dtype) for name, array in feed.items()}
    feeds = [feed | {name: with_value(feed[name], (0, 1, -1, -1), value)} for name in feed for value in NOT_FINITE]
    session, _ = check("y = Attention (x, k, v)", feeds)
    assert any("attention" in name for name in launch_names(session))
