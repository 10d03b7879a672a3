"""MatMul, Gemm, Einsum and Det."""

import numpy as np

from onnx_gpu.errors import Fail
from tests.operators.node_cases import HALF_TYPES, NAN, case, cases, floats, ints
from tests.support import random_array as rand

A, B = rand((3, 5)), rand((5, 4))


def einsum(equation, *shapes, dtype=np.float32):
    inputs = [rand(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    return case("Einsum", *inputs, equation=equation, want=np.einsum(equation, *inputs), atol=1e-5)


@cases(
    *(
        case("MatMul", rand(a), rand(b, seed=1), atol=1e-5)
        for a, b in (
            ((3, 5), (5, 4)),
            ((5,), (5,)),
            ((5,), (2, 5, 3)),
            ((2, 3, 5), (5,)),
            ((2, 3, 5), (5, 4)),
            ((3, 5), (2, 5, 4)),
            ((2, 1, 3, 5), (3, 5, 2)),
            ((33, 67), (67, 35)),
            ((0, 5), (5, 4)),
            ((2, 0, 5), (5, 4)),
        )
    ),
    case("MatMul", rand((2, 3, 0)), rand((0, 4)), want=np.zeros((2, 3, 4), np.float32)),
    case("MatMul", rand((2, 3, 5)), B, constant=(1,)),
    *(case("MatMul", rand((4, 200), half), rand((200, 8), half), atol=1e-5) for half in HALF_TYPES),
    case("MatMul", A.astype(np.float64), B.astype(np.float64)),
    case("MatMul", ints(2**30 + 1, 1), ints(2**30 + 1, 1), want=np.int64((2**30 + 1) ** 2 + 1)),
    case("MatMul", rand((3, 5), np.uint32), rand((5, 2), np.uint32)),
    case("MatMul", A, A, error="inner sizes differ: 5 and 3", raises=Fail),
    case("MatMul", rand((2, 3, 5)), rand((3, 5, 4)), error="do not broadcast"),
    case("MatMul", np.float32(1), A, error="rank of at least 1"),
)
def test_matmul(node, provider):
    node.check(provider)


@cases(
    case("Gemm", A, B),
    *(case("Gemm", A, B, rand(shape), alpha=0.5, beta=2.0) for shape in ((), (4,), (3, 1), (3, 4))),
    case("Gemm", A.T, B, rand((4,)), transA=1, opset=7),
    case("Gemm", A, B.T, rand((4,)), transB=1, constant=(1, 2)),
    case("Gemm", *(each.astype(np.float16) for each in (A.T, B.T, rand((4,)))), transA=1, transB=1),
    case("Gemm", A, B, floats(NAN), beta=0.0, want=A @ B),
    case("Gemm", rand((2, 0)), rand((0, 1)), floats(3), want=np.float32([[3], [3]])),
    case("Gemm", np.int64([[2**55 + 1]]), np.int64([[3]]), ints(1), alpha=2.0, want=np.int64([[6 * (2**55 + 1) + 1]])),
    case("Gemm", np.stack([A, -A]), B, opset=29, want=np.stack([A @ B, -A @ B])),
    case("Gemm", A[None], B, error="rank 2"),
    case("Gemm", A, B, rand((2, 3, 4)), error="does not broadcast"),
)
def test_gemm(node, provider):
    node.check(provider)


@cases(
    einsum("bij,bjk->bik", (2, 3, 4), (2, 4, 5)),
    einsum("ba", (2, 3)),
    einsum("aB, c", (2, 3), (4,)),
    einsum("ii->i", (3, 3)),
    einsum("ii", (3, 3)),
    einsum("...ij,...j->...i", (2, 1, 3, 4), (1, 5, 4)),
    einsum("ij,jk,kl->li", (2, 3), (3, 4), (4, 5)),
    einsum("ij,ij->j", (1, 3), (2, 3)),
    einsum(",i->", (), (3,)),
    einsum("ij,jk", (2, 0), (0, 3)),
    einsum("ij,kj->ik", (2, 3), (4, 3), dtype=np.int32),
    case("Einsum", A, equation="ijk->i", error="does not fit an input of rank 2"),
    case("Einsum", A, equation="ij->k", error="no input has"),
    case("Einsum", A, A, equation="ij,jk", error="sizes of 'j' differ"),
    case("Det", rand((2, 4, 4)), atol=1e-5),
    case("Det", np.float32([[0, 1], [1, 0]]), want=np.float32(-1)),
    case("Det", np.float16([[1, 2], [2, 4]]), want=np.float16(0)),
    case("Det", A, error="square"),
)
def test_einsum_and_determinant(node, provider):
    node.check(provider)
