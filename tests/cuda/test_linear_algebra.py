"""Einsum, Det and GroupedMatMul at the sizes and forms where the CUDA provider changes its method."""

import numpy as np
import onnx
import pytest

from onnx_gpu import errors
from tests.support import CPU, CUDA, assert_same, node_model, open_session, random_array, run_node

pytestmark = pytest.mark.cuda

needs_opset_29 = pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="this onnx has no opset 29")


def check_node(op_type, inputs, tolerance=1e-5, **details):
    got, want = (run_node(provider, op_type, inputs, **details) for provider in (CUDA, CPU))
    assert_same(got, want, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bqhd,bkhd->bhqk", [(2, 3, 4, 5), (2, 6, 4, 5)]),
        ("bi,bi->b", [(3, 7), (3, 7)]),
        ("iij,jkl->ki", [(3, 3, 4), (4, 2, 5)]),
        ("bij,bjk->bik", [(1, 3, 4), (2, 1, 5)]),
        ("i,j,ijk->k", [(3,), (4,), (3, 4, 2)]),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_einsum(equation, shapes, dtype):
    inputs = [random_array(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    check_node("Einsum", inputs, equation=equation, dynamic=dtype == np.float32)


def test_einsum_never_forms_a_needless_outer_product():
    inputs = [random_array((40, 2)), random_array((2, 50)), random_array((50,))]
    model, feed = node_model("Einsum", inputs, equation="ij,jk,k->i")
    session = open_session(model, CUDA)
    assert_same(session.run(None, feed), [inputs[0] @ inputs[1] @ inputs[2]], atol=1e-4)
    launches = session.explain()["parts"][0]["launches"]
    assert max(region["bytes"] for launch in launches for region in launch["writes"]) < 4 * 40 * 50


@pytest.mark.parametrize("shape", [(3, 2, 5, 5), (2, 37, 37), (2, 1, 1), (2, 0, 0), (0, 3, 3)])
def test_determinants(shape):
    check_node("Det", [random_array(shape, np.float64)], tolerance=1e-10, dynamic=True)


def test_determinants_that_are_zero_or_nan_or_pass_through_huge_products():
    x = np.float32([np.zeros((3, 3)), np.diag([1, np.nan, 1]), np.diag([2.0**100, 2.0**100, -(2.0**-100)])])
    assert_same(run_node(CUDA, "Det", [x]), [np.float32([0, np.nan, -(2.0**100)])])


@needs_opset_29
@pytest.mark.parametrize("tokens", [3, 90])
@pytest.mark.parametrize("transposed", [0, 1])
def test_grouped_matmul_with_crowded_and_unused_groups(tokens, transposed):
    groups = np.random.default_rng(0).choice([1, 1, 1, 2, 4], (tokens, 2))
    weights = random_array((6, 19, 10) if transposed else (6, 10, 19))
    inputs = [random_array((tokens, 10)), weights, groups, random_array((6, 19))]
    check_node("GroupedMatMul", inputs, opset=29, transB=transposed, dynamic=bool(transposed))


@needs_opset_29
@pytest.mark.parametrize(("tokens", "group"), [(2, -1), (40, 2)])
def test_a_group_that_does_not_exist(tokens, group):
    inputs = [random_array((tokens, 4)), random_array((2, 4, 3)), np.full((tokens, 1), group)]
    with pytest.raises(errors.InvalidArgument, match=rf"index {group} is out of range \[0, 1\]"):
        run_node(CUDA, "GroupedMatMul", inputs, opset=29)
