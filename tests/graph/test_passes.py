"""What the passes remove, and the look-alikes that they must leave."""

import numpy as np
import pytest

from onnx_gpu.ir.structure import constant_of
from onnx_gpu.model.loader import ModelFile
from onnx_gpu.providers.cpu.provider import CpuProvider
from onnx_gpu.session.compiled_model import compile_graph
from tests.support import CPU, CUDA, assert_same, open_session, parse_model, random_array

CONSTANTS = {
    "w": random_array((3, 3, 1, 1)),
    "vector": abs(random_array((3,))),
    "per_channel": random_array((3, 1, 1)),
    "matrix": random_array((3, 5)),
    "huge": [4096, 4096],
    "two": np.float32(2),
    "also_two": np.float32(2),
}
NORM = "BatchNormalization (c, vector, vector, vector, vector)"
TO_NHWC = "Transpose <perm = [0, 2, 3, 1]>"


def optimized(nodes, outputs="y"):
    model = parse_model(f"g (float[2, 3, 3, 3] x) => ({outputs}) {{ {nodes} }}", **CONSTANTS)
    return model, open_session(model, CPU)


def operators(session):
    return " ".join(node["op_type"] for node in session.explain()["nodes"])


@pytest.mark.parametrize(
    ("nodes", "outputs", "left"),
    [
        ("unused = Exp (x)  i = Identity (x)  c = Cast <to = 1> (i)  d = Dropout (c)  y = Neg (d)", "y", "Neg"),
        ("h = Cast <to = 10> (x)  y = Cast <to = 1> (h)", "y", "Cast Cast"),
        ("n = Neg (vector)  e = Exp (n)  y = Add (x, e)", "y", "Add"),
        ("a = Mul (x, two)  b = Mul (x, also_two)  y = Add (a, b)", "y, b", "Mul Add"),
        ("a = Softmax <axis = 0> (x)  b = Softmax <axis = 1> (x)  y = Add (a, b)", "y", "Softmax Softmax Add"),
        (f"c = Conv (x, w)  n = {NORM}  m = Mul (per_channel, n)  y = Add (m, two)", "y", "Conv"),
        (f"c = ConvTranspose (x, w, vector)  y = {NORM}", "y", "ConvTranspose"),
        (f"c = Conv (x, w)  y = {NORM}", "y, c", "Conv BatchNormalization"),
        ("c = Conv (x, w)  y = Add (c, vector)", "y", "Conv Add"),  # along the width, not the channels
        ("c = Conv (x, w)  y = Mul (c, c)", "y", "Conv Mul"),
        (f"t = {TO_NHWC} (x)  u = Transpose <perm = [0, 3, 1, 2]> (t)  y = Neg (u)", "y", "Neg"),
        (f"t = {TO_NHWC} (x)  u = {TO_NHWC} (t)  y = Neg (u)", "y", "Transpose Transpose Neg"),
        ("p = MatMul (x, matrix)  y = Shape <start = -1> (p)", "y, p", "MatMul"),
        ("p = MatMul (x, matrix)  y = Shape <start = -2> (p)", "y", "MatMul Shape"),
        ("p = MatMul (x, vector)  y = Shape <start = -1> (p)", "y", "MatMul Shape"),
    ],
)
def test_the_passes_leave_these_nodes_and_the_same_results(nodes, outputs, left):
    model, session = optimized(nodes, outputs)
    assert operators(session) == left
    feed = {"x": random_array((2, 3, 3, 3))}
    assert_same(session.run(None, feed), open_session(model, CPU, optimize=False).run(None, feed), atol=1e-5)


def test_random_nodes_are_neither_folded_nor_merged():
    _, session = optimized("a = RandomUniformLike (w)  b = RandomUniformLike (w)  y = Sub (a, b)")
    assert operators(session) == "RandomUniformLike RandomUniformLike Sub"


def test_a_huge_constant_is_not_made_at_load():
    _, session = optimized("y = ConstantOfShape (huge)")
    assert operators(session) == "ConstantOfShape"


@pytest.mark.parametrize(("weight", "scale"), [(300, 300), (0.01, 1e-4)])
def test_a_scale_that_would_push_float16_weights_out_of_range_is_not_folded(weight, scale):
    model = parse_model(
        "g (float16[1, 1, 2] x) => (y) { c = Conv (x, w)  y = Mul (c, scale) }",
        w=np.full((1, 1, 1), weight, np.float16),
        scale=np.float16(scale),
    )
    assert operators(open_session(model, CPU)) == "Conv Mul"


@pytest.mark.parametrize("provider", [CPU, pytest.param(CUDA, marks=pytest.mark.cuda)])
def test_the_transpose_of_a_tied_table_is_folded_without_a_copy(provider):
    table, ids = random_array((300, 40)), np.array([5, 299, 0])
    text = "g (int64[n] ids) => (y) { rows = Gather (table, ids)  head = Transpose (table)  y = MatMul (rows, head) }"
    model = parse_model(text, table=table)
    assert_same(open_session(model, provider).run(None, {"ids": ids}), [table[ids] @ table.T], atol=1e-4)
    loaded = ModelFile(model).load()
    compile_graph(loaded, [CpuProvider({}, threads=0)], ())
    gather, product = loaded.graph
    assert np.shares_memory(constant_of(gather.inputs[0]), constant_of(product.inputs[1]))
