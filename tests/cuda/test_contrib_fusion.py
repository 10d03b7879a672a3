"""The operators that onnxruntime's optimisers write cost no more launches than what they replace."""

import itertools

import numpy as np
import pytest

from tests.cuda.small_models import launch_names
from tests.support import CPU, CUDA, assert_same, open_session, parse_model, random_array

pytestmark = pytest.mark.cuda

WIDTH, HEADS = 32, 4
WEIGHTS = {
    **{name: random_array((WIDTH, WIDTH), seed=seed) / 6 for seed, name in enumerate(("wq", "wk", "wv"))},
    "wqkv": random_array((WIDTH, 3 * WIDTH)) / 6,
    "bias": random_array((3 * WIDTH,)),
    "packed_shape": [0, 0, HEADS, 3, -1],
}
PROJECTIONS = "q = MatMul (x, wq)  k = MatMul (x, wk)  v = MatMul (x, wv)"
MHA = f"com.microsoft.MultiHeadAttention <num_heads = {HEADS}>"
PACKED_MHA = f"com.microsoft.PackedMultiHeadAttention <num_heads = {HEADS}>"
ATTENTION = f"com.microsoft.Attention <num_heads = {HEADS}>"
TYPES = {"float32": "float", "float16": "float16", "int32": "int32"}


def launches(nodes, tolerance=2e-5, **feed):
    """With the batch and the length dynamic."""

    def declared(name, array):
        sizes = [{2: "batch", 19: "length"}.get(size, str(size)) for size in array.shape]
        return f"{TYPES[array.dtype.name]}[{', '.join(sizes)}] {name}"

    inputs = ", ".join(declared(*each) for each in feed.items())
    model = parse_model(f"g ({inputs}) => (y) {{ {nodes} }}", **WEIGHTS)
    session, oracle = open_session(model, CUDA), open_session(model, CPU, optimize=False)
    assert_same(session.run(None, feed), oracle.run(None, feed), rtol=tolerance, atol=tolerance)
    return launch_names(session)


X = random_array((2, 19, WIDTH))
ONE_ATTENTION = ["map_kernel", "cublaslt_gemm", "attention_kernel"]  # the first copies `x` for the library


@pytest.mark.parametrize(
    "nodes",
    [
        f"{PROJECTIONS}  y = {MHA} (q, k, v, bias)",
        f"p = MatMul (x, wqkv)  qkv = Reshape (p, packed_shape)  y = {MHA} (qkv)",
    ],
    ids=["biases", "packed_qkv"],
)
def test_keys_and_values_are_read_where_the_product_left_them(nodes):
    assert launches(nodes, x=X) == ONE_ATTENTION


def test_cached_keys_and_values_are_not_copied_for_a_bias_that_they_do_not_get():
    k, v = (random_array((2, HEADS, 19, WIDTH // HEADS), seed=seed) for seed in range(2))
    assert launches(f"q = MatMul (x, wq)  y = {MHA} (q, k, v, bias)", x=X, k=k, v=v) == ONE_ATTENTION


@pytest.mark.parametrize("mask", [np.int32([19, 4]), np.int32(np.arange(19) < [[19], [4]])], ids=["ends", "flags"])
def test_a_padding_mask_is_applied_within_the_attention(mask):
    assert launches(f"y = {ATTENTION} (x, wqkv, bias, mask)", x=X, mask=mask) == ONE_ATTENTION


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float16, 5e-3)])
@pytest.mark.parametrize(("bias_shape", "is_inner"), [((2, 1, 1, 19), 1), ((3, 19, 19), 0)])
def test_bias_softmax_between_two_products_is_one_attention(bias_shape, is_inner, dtype, tolerance):
    nodes = f"""
        s = com.microsoft.FusedMatMul <alpha = 0.25, transB = 1> (q, k)
        p = com.microsoft.BiasSoftmax <axis = 3, is_inner_broadcast = {is_inner}> (s, mask)
        y = MatMul (p, v)"""
    feed = {name: random_array((2, 3, 19, 16), dtype, seed) for seed, name in enumerate("qkv")}
    assert launches(nodes, tolerance, mask=random_array(bias_shape, dtype), **feed) == ["attention_kernel"]


def test_a_packed_batch_is_not_padded_again_for_each_layer():
    def layers(count):
        values = ["x", *(f"x{number}" for number in range(1, count)), "y"]
        return " ".join(
            f"""q{at} = MatMul ({x}, wq)  k{at} = MatMul ({x}, wk)  v{at} = MatMul ({x}, wv)
            {y} = {PACKED_MHA} (q{at}, k{at}, v{at}, bias, offsets, starts)"""
            for at, (x, y) in enumerate(itertools.pairwise(values))
        )

    feed = {"x": X[0, :5], "offsets": np.int32([[0, 1, 3], [4, 5, 2]]), "starts": np.int32([0, 2, 5])}
    first = launches(layers(1), **feed)
    assert launches(layers(2), **feed) == [*first, "cublaslt_gemm", "attention_kernel"]


@pytest.mark.parametrize(
    "nodes",
    [
        "p = MatMul (x, w)  y = com.microsoft.FastGelu (p, b)",
        "p = MatMul (x, w)  h = Add (p, b)  y = com.microsoft.FastGelu (h)",
        "y = com.microsoft.GemmFastGelu (x, w, b)",
    ],
    ids=["with_bias", "after_bias", "with_product"],
)
def test_fast_gelu_in_float16_is_the_epilogue_of_its_product(nodes):
    weights = {"w": WEIGHTS["wq"].astype(np.float16), "b": random_array((WIDTH,), np.float16)}
    text = f"g (float16[2, 19, {WIDTH}] x) => (z) {{ {nodes}  z = MatMul (y, w) }}"
    model, feed = parse_model(text, **weights), {"x": X.astype(np.float16)}
    session = open_session(model, CUDA)
    assert_same(session.run(None, feed), open_session(model, CPU).run(None, feed), rtol=5e-3, atol=5e-3)
    assert launch_names(session) == ["map_kernel", "cublaslt_gemm", "cublaslt_gemm", "map_kernel"]
