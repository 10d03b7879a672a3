"""Products of one value by several weights are one library call, and odd widths are padded for tensor cores."""

import numpy as np
import pytest

from onnx_gpu import DeviceTensor
from tests.cuda.small_models import cuda_part
from tests.support import CPU, CUDA, assert_same, open_session, parse_model, random_array

pytestmark = pytest.mark.cuda

WEIGHTS = {
    **{f"w{number}": random_array((8, 8), seed=number) for number in range(6)},
    "narrow": random_array((8, 3)),
    "single": random_array((8, 1)),
    "vector": random_array((8,)),
    "stacked": random_array((2, 8, 8)),
    "bias": random_array((8,), seed=1),
    "full": random_array((10, 8)),
    "rows": [10, 8],
}


def nodes_of_each_call(nodes, outputs):
    model = parse_model(f"g (float[2, length, 8] given) => ({outputs}) {{ x = Tanh (given)  {nodes} }}", **WEIGHTS)
    session, feed = open_session(model, CUDA), {"given": random_array((2, 5, 8))}
    assert_same(session.run(None, feed), open_session(model, CPU, optimize=False).run(None, feed), atol=1e-5)
    return [len(launch["nodes"]) for launch in cuda_part(session)["launches"] if launch["name"] == "cublaslt_gemm"]


@pytest.mark.parametrize(
    ("nodes", "outputs", "calls"),
    [
        ("a = MatMul (x, w0)  b = MatMul (x, w1)  y = Mul (a, b)", "y", [2]),
        ("a = MatMul (x, w0)  y = Add (a, bias)  z = MatMul (x, narrow)  t = MatMul (x, single)", "y, z, t", [4]),
        # The second comes only after the first has been used.
        ("a = MatMul (x, w0)  y = Exp (a)  b = MatMul (x, w1)  z = Add (bias, b)", "y, z", [3]),
        ("a = MatMul (x, w0)  y = Add (a, bias)  b = MatMul (x, w1)", "y, a, b", [2]),
        ("a = MatMul (x, w0)  y = MatMul (a, w1)  z = MatMul (x, w2)", "y, z", [2, 1]),
        ("f = Reshape (x, rows)  y = Gemm <transB = 1> (f, w0, bias)  z = Gemm (f, w1)", "y, z", [2]),
        ("f = Reshape (x, rows)  y = Gemm <alpha = 2.0> (f, w0)  z = Gemm (f, w1)", "y, z", [1, 1]),
        ("f = Reshape (x, rows)  y = Gemm (f, w0, full)  z = Gemm (f, w1)", "y, z", [1, 1]),
        ("a = MatMul (x, w0)  r = Relu (a)  b = MatMul (x, w1)  y = Mul (r, b)", "y", [2, 1]),
        ("y = MatMul (x, w0)  z = MatMul (x, stacked)  t = MatMul (x, vector)", "y, z, t", [1, 1, 1]),
        ("y = MatMul (x, w0)  other = Neg (x)  z = MatMul (other, w1)", "y, z", [1, 1]),
        ("  ".join(f"y{n} = MatMul (x, w{n})" for n in range(6)), "y0, y1, y2, y3, y4, y5", [4, 2]),
    ],
)
def test_which_products_are_joined(nodes, outputs, calls):
    assert nodes_of_each_call(nodes, outputs) == calls


def test_joined_weights_are_uploaded_once_and_not_on_their_own_too():
    weights = {name: random_array((64, 64), seed=seed) for seed, name in enumerate("vw")}
    nodes = "x = Tanh (given)  a = MatMul (x, v)  b = MatMul (x, w)  y = Mul (a, b)"
    session = open_session(parse_model(f"g (float[rows, 64] given) => (y) {{ {nodes} }}", **weights), CUDA)
    for given in (random_array((30, 64)), random_array((1, 64))):
        want = (np.tanh(given) @ weights["v"]) * (np.tanh(given) @ weights["w"])
        assert_same(session.run(None, {"given": given}), [want], rtol=1e-4, atol=1e-3)
    unaligned = DeviceTensor.empty([65], np.float32).view([1, 64], byte_offset=4)
    session.run(None, {"given": unaligned})  # which gets a plan of its own
    assert cuda_part(session)["lowerings"] > 1
    assert cuda_part(session)["memory"]["weight_bytes"] == 2 * 64 * 64 * 4


@pytest.mark.parametrize(("dtype", "element", "stored"), [(np.float16, "float16", 72), (np.float32, "float", 67)])
def test_an_odd_width_is_padded_where_tensor_cores_multiply(dtype, element, stored):
    weights, bias, x = (random_array(shape, dtype) for shape in ((16, 67), (67,), (9, 16)))
    model = parse_model(f"g ({element}[9, 16] x) => (y) {{ p = MatMul (x, w)  y = Add (p, b) }}", w=weights, b=bias)
    session = open_session(model, CUDA)
    assert_same(session.run(None, {"x": x}), [(x.astype(np.float32) @ weights + bias).astype(dtype)], rtol=2e-3)
    (call,) = (launch for launch in cuda_part(session)["launches"] if launch["name"] == "cublaslt_gemm")
    assert call["writes"][0]["bytes"] == 9 * stored * x.itemsize


@pytest.mark.slow
def test_a_chain_of_products_deeper_than_pythons_stack():
    nodes = "  ".join(f"x{step + 1} = MatMul (x{step}, turn)" for step in range(600))
    session = open_session(parse_model(f"g (float[2, 2, 2] x0, float[2, 2, 2] turn) => (x600) {{ {nodes} }}"), CUDA)
    x = random_array((2, 2, 2))
    assert_same(session.run(None, {"x0": x, "turn": np.float32([[[0, 1], [1, 0]]] * 2)}), [x])


def test_a_tied_embedding_is_not_held_a_second_time_for_its_padding():
    table = random_array((67, 16), np.float16)
    nodes = "x = Gather (table, ids)  y = Gemm <transB = 1> (x, table)"
    session = open_session(parse_model(f"g (int64[9] ids) => (y) {{ {nodes} }}", table=table), CUDA)
    session.run(None, {"ids": np.arange(9)})
    assert cuda_part(session)["memory"]["weight_bytes"] < 2 * table.nbytes
