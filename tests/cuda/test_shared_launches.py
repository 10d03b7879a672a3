"""Small work that takes no launch of its own: a reduction of the inputs, and a map after a row kernel."""

import pytest

from tests.cuda.small_models import cuda_part, launch_names
from tests.support import CPU, CUDA, assert_same, open_session, parse_model, random_array

pytestmark = pytest.mark.cuda

GEMM, MAP, ROW = "cublaslt_gemm", "map_kernel", "row_kernel"
CONSTANTS = {"w": random_array((72, 72)) / 8, "gain": random_array((72,)), "last": [-1], "first": [0], "one": [1]}


def checked(inputs, outputs, nodes, *feeds):
    model = parse_model(f"g ({inputs}) => ({outputs}) {{ {nodes} }}", **CONSTANTS)
    session, oracle = open_session(model, CUDA), open_session(model, CPU, optimize=False)
    for shapes in feeds:
        feed = {name: random_array(shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
        assert_same(session.run(None, feed), oracle.run(None, feed), atol=1e-3, rtol=1e-4)
    return session


@pytest.mark.parametrize(("head", "host"), [("Neg (x)", MAP), ("LayerNormalization (x, gain)", ROW)])
@pytest.mark.parametrize(
    ("declared", "reduction", "shapes"),
    [
        ("b, n", "t = ReduceSum (m, last)", [(9, 5), (11, 700), (70, 3), (9, 1)]),
        ("b, 21", "t = ReduceMax (m, last)", [(9, 21), (130, 21)]),
        ("n, 40", "s = ReduceSum (m, first)  t = Transpose (s)", [(5, 40), (333, 40)]),
    ],
    ids=["any length", "short", "across memory"],
)
def test_a_small_reduction_of_an_input_rides_in_the_first_kernel(head, host, declared, reduction, shapes):
    nodes = f"h = {head}  p = MatMul (h, w)  q = MatMul (p, w)  {reduction}  y = Mul (q, t)"
    feeds = [{"x": (shape[0] if declared[0] == "b" else 40, 72), "m": shape} for shape in shapes]
    rows = "b" if declared[0] == "b" else 40
    session = checked(f"float[{rows}, 72] x, float[{declared}] m", "y", nodes, *feeds)
    assert launch_names(session) == [host, GEMM, GEMM, MAP]
    assert sum(region["kind"] != "weight" for region in cuda_part(session)["launches"][0]["reads"]) == 2


@pytest.mark.parametrize(("source", "length"), [("m", 8000), ("p", 8)], ids=["large", "of a later result"])
def test_any_other_reduction_keeps_its_launch(source, length):
    nodes = f"p = MatMul (x, w)  s = ReduceMax ({source})  y = Mul (p, s)"
    session = checked(f"float[9, 72] x, float[3, {length * 3}] m", "y", nodes, {"x": (9, 72), "m": (3, length * 3)})
    assert launch_names(session)[:3] == [MAP, GEMM, ROW]


@pytest.mark.parametrize("reader", ["Slice (n, first, one, one)", "Gather <axis = 1> (n, last)"])
def test_a_norm_is_one_kernel_though_a_part_of_it_is_read_first(reader):
    nodes = f"n = LayerNormalization (x, gain)  part = {reader}  y = Neg (part)  z = Abs (n)"
    session = checked("float[b, s, 72] x", "y, z", nodes, {"x": (3, 7, 72)}, {"x": (2, 13, 72)})
    assert launch_names(session) == [ROW, MAP]


def test_a_norms_statistics_are_one_kernel_if_only_a_part_of_it_is_read():
    nodes = "n = LayerNormalization (x, gain)  y = Slice (n, first, one, one)"
    assert launch_names(checked("float[3, 7, 72] x", "y", nodes, {"x": (3, 7, 72)})) == [ROW, MAP]


@pytest.mark.parametrize(("tail", "launches"), [("Sigmoid (n)", 3), ("Transpose (n)", 4)])
def test_a_row_kernel_takes_the_map_after_it_unless_that_transposes(tail, launches):
    nodes = f"n = LayerNormalization (x, gain)  y = MatMul (n, w)  z = {tail}"
    session = checked("float[b, 72] x", "y, z", nodes, {"x": (9, 72)}, {"x": (37, 72)})
    assert len(launch_names(session)) == launches
