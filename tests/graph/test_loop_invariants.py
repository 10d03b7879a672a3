"""A carried value that never changes is taken out of its Loop, and any other stays."""

import numpy as np
import onnx_ir as ir
import pytest

import onnx_gpu
from onnx_gpu.ir.structure import all_graphs, is_operator
from tests.cuda.small_models import cuda_part
from tests.support import CPU, CUDA, assert_same, open_session, parse_model, random_array

W = random_array((256, 256)) / 16
STEP = "m = MatMul (p, k)  q = Tanh (m)"
# The nodes, and how many values each Loop still carries.
CASES = {
    "weights": (f"y, z = Loop (n, yes, x, w) <body = l (i, g, p, k) => (g, q, k) {{ {STEP} }}>", [1]),
    "through an Identity, before a scan output": (
        f"a, y, z = Loop (n, yes, w, x) <body = l (i, g, k, p) => (g, o, q, s) {{ {STEP}  o = Identity (k)"
        "  s = Cast <to = 1> (i) }>",
        [1],
    ),
    "all of them": ("y, z = Loop (n, yes, x, w) <body = l (i, g, p, k) => (g, p, k) { }>", [2]),
    "exchanged": ("e = Exp (x)  y, z = Loop (n, yes, x, e) <body = l (i, g, a, b) => (g, b, a) { }>", [2]),
    "handed to another too": ("e = Exp (x)  y, z = Loop (n, yes, x, e) <body = l (i, g, a, b) => (g, a, a) { }>", [2]),
    "through two loops": (
        f"""y, z = Loop (n, yes, x, w) <body = outer (j, h, a, b) => (h, c, b) {{
            c, d = Loop (n, yes, a, b) <body = inner (i, g, p, k) => (g, q, k) {{ {STEP} }}> }}>""",
        [1, 1],
    ),
}


def model_of(nodes):
    return parse_model(f"g (int64 n, float[1, 256] x) => (y, z) {{ {nodes} }}", w=W, yes=np.True_)


def feed_of(trips):
    return {"n": np.array(trips), "x": random_array((1, 256))}


@pytest.mark.parametrize("provider", [CPU, pytest.param(CUDA, marks=pytest.mark.cuda)])
@pytest.mark.parametrize("case", CASES)
def test_the_results_are_the_same(case, provider):
    model = model_of(CASES[case][0])
    session, oracle = open_session(model, provider), open_session(model, CPU, optimize=False)
    for trips in (3, 0):
        assert_same(session.run(None, feed_of(trips)), oracle.run(None, feed_of(trips)), atol=1e-5)


@pytest.mark.parametrize("case", CASES)
def test_a_saved_model_carries_only_what_changes(case, tmp_path):
    nodes, carried = CASES[case]
    options = onnx_gpu.SessionOptions()
    options.optimized_model_filepath = path = str(tmp_path / "saved.onnx")
    wanted = onnx_gpu.InferenceSession(model_of(nodes), options, [CPU]).run(None, feed_of(2))
    graphs = all_graphs(ir.load(path).graph)
    assert [len(node.inputs) - 2 for graph in graphs for node in graph if is_operator(node, "Loop")] == carried
    assert_same(open_session(path, CPU).run(None, feed_of(2)), wanted)


@pytest.mark.cuda
def test_carried_weights_are_read_in_place():
    session = open_session(model_of(CASES["through an Identity, before a scan output"][0]), CUDA)
    session.run(None, feed_of(2))
    launches = cuda_part(session)["launches"]
    assert [each["name"] for each in launches if any(r["bytes"] == W.nbytes for r in each["reads"])] == ["gemv_kernel"]
