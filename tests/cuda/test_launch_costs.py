"""What `explain` says that each launch costs."""

import numpy as np
import pytest

from onnx_gpu.device import driver
from tests.cuda.small_models import cuda_part, encoder, encoder_feed
from tests.support import CUDA, open_session, parse_model, random_array

pytestmark = pytest.mark.cuda

X = random_array((40, 64))
CONSTANTS = {
    "table": random_array((1000, 64)),
    "w": random_array((16, 24)),
    "ids": np.array([7, 900, 3]),
    "others": np.array([1, 2, 5]),
    "places": np.array([[3], [5]]),
    "rows": random_array((2, 64)),
    **{f"n{number}": [number] for number in (0, 1, 2, 8, 16, 64)},
}


def launches_of(nodes, **options):
    session = open_session(
        parse_model(f"g (float[n, 64] x) => (y) {{ {nodes} }}", **CONSTANTS), CUDA, optimize=False, **options
    )
    return session.explain({"x": X})["parts"][0]["launches"]


def elements(launch, access, kind):
    return sorted(region["bytes"] // 4 for region in launch[access] if region["kind"] == kind)


@pytest.mark.parametrize(
    ("nodes", "read", "written"),
    [
        ("y = Relu(x)", 40 * 64, 40 * 64),
        ("y = Slice(x, n0, n2, n0)", 2 * 64, 2 * 64),
        ("y = Slice(x, n8, n16, n1)", 40 * 8, 40 * 8),
        ("y = Slice(x, n0, n64, n1, n8)", 40 * 8, 40 * 8),
        ("a = Slice(x, n0, n8, n1) b = Slice(x, n8, n16, n1) y = Add(a, b)", 40 * 16, 40 * 8),
        ("a = Slice(x, n0, n8, n1) b = Slice(x, n0, n2, n1) y = Concat<axis = 1>(a, b)", 40 * 8, 40 * 10),
        ("a = Slice(x, n0, n1, n0) size = Shape(x) y = Expand(a, size)", 64, 40 * 64),
        ("a = Slice(x, n0, n16, n1) y = Softmax(a)", 40 * 16, 40 * 16),
        ("y = ReduceSum(x, n1)", 40 * 64, 40),
        ("y = Gather(x, others)", 3 * 64, 3 * 64),
    ],
)
def test_a_region_has_the_bytes_that_a_kernel_touches_once_each(nodes, read, written):
    (launch,) = launches_of(nodes)
    assert (elements(launch, "reads", "external"), elements(launch, "writes", "external")) == ([read], [written])


@pytest.mark.parametrize(
    ("nodes", "rows"),
    [
        ("y = Gather(table, ids)", 3),
        ("a = Gather(table, ids) y = Softmax(a)", 3),
        ("a = Gather(table, ids) b = Gather(table, others) y = Add(a, b)", 6),
    ],
)
def test_a_lookup_touches_only_its_rows_of_the_table(nodes, rows):
    (launch,) = launches_of(nodes)
    assert elements(launch, "reads", "weight")[-1] == rows * 64


def test_a_library_touches_only_its_slice_of_a_buffer():
    launches = launches_of("h = Gemm<transB = 1>(x, table) a = Slice(h, n0, n16, n1) y = MatMul(a, w)")
    last = [each for each in launches if each["name"] == "cublaslt_gemm"][-1]
    assert (elements(last, "reads", "activation"), elements(last, "writes", "activation")) == ([40 * 16], [40 * 24])


def test_a_scatter_touches_only_the_rows_that_it_updates():
    launches = launches_of('y = ScatterND<reduction = "add">(x, places, rows)')
    (scatter,) = (each for each in launches if each["name"] == "scatter_rows_kernel")
    assert elements(scatter, "writes", "activation") == [2 * 64]


def test_blocks_are_those_that_are_launched(monkeypatch):
    session = open_session(encoder(), CUDA, enable_cuda_graph=0)
    launch_kernel, grids = driver.launch_kernel, []

    def counted(kernel, blocks, *arguments, **options):
        grids.append(blocks)
        launch_kernel(kernel, blocks, *arguments, **options)

    monkeypatch.setattr(driver, "launch_kernel", counted)
    session.run(None, encoder_feed(2, 9))  # with any known-answer check
    grids.clear()
    session.run(None, encoder_feed(5, 120))
    launches = cuda_part(session)["launches"]
    assert [each["blocks"] for each in launches if each["name"] != "cublaslt_gemm"] == grids and max(grids) > 1
    assert {each["blocks"] for each in launches if each["name"] == "cublaslt_gemm"} == {None}


@pytest.mark.parametrize(("options", "is_used"), [({}, False), ({"use_tf32": 1}, True), ({"precision": "fp16"}, True)])
def test_tensor_cores_follow_the_type_and_only_products_use_them(options, is_used):
    for launch in open_session(encoder(), CUDA, **options).explain(encoder_feed(2, 40))["parts"][0]["launches"]:
        multiplies = launch["name"] in ("cublaslt_gemm", "attention_kernel")
        assert launch["tensor_cores"] is (is_used and multiplies)


def test_candidates_start_with_the_one_that_ran():
    *_, product, copy = launches_of("a = Slice(x, n0, n16, n1) y = MatMul(a, w)")
    assert product["candidates"][0] == product["name"] == "cublaslt_gemm" and len(product["candidates"]) > 1
    assert copy["candidates"] == ["map_kernel"]


def test_a_copy_for_a_sequence_has_costs_too():
    launches = launches_of("pieces = SplitToSequence(x) y = ConcatFromSequence<axis = 1>(pieces)")
    assert launches and all(each["blocks"] > 0 and not each["tensor_cores"] and each["candidates"] for each in launches)
