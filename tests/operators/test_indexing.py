"""Gathers, scatters, and the operators that choose elements by their values."""

import numpy as np

from onnx_gpu.errors import InvalidArgument
from tests.operators.node_cases import INF, INT64_MAX, INT64_MIN, NAN, case, cases, floats, ints
from tests.support import (
    BFLOAT16,
)
from tests.support import random_array as rand

X = rand((3, 4, 2))
ROW = floats(10, 20, 30)


def out_of_range(op_type, *inputs, index):
    return case(op_type, *inputs, error=rf"index {index} is out of range \[-3, 2\]", raises=InvalidArgument)


@cases(
    case("Gather", X, np.int64([[2, -3], [0, 0]])),
    case("Gather", X, np.int32([3, -1]), axis=-2),
    case("Gather", X.astype(BFLOAT16), np.int64(-1), axis=2, constant=(1,)),
    case("Gather", ints(2**60 + 1, 2), np.int64(0)),
    case("Gather", X, ints(), axis=1),
    case("Gather", rand((0, 2)), ints(1), axis=1),
    out_of_range("Gather", X, ints(0, 3), index=3),
    out_of_range("Gather", X, np.int64(-4), index=-4),
    out_of_range("Gather", X, ints(2**32), index=2**32),
    case("Gather", X, ints(0), axis=3, error="axis 3 is out of range"),
    case("GatherND", X, np.int64([[2, -1], [0, 1]])),
    case("GatherND", X, ints(1, 2, 0), opset=11),
    case("GatherND", X, np.int64([[[3], [0]], [[-1], [1]], [[2], [2]]]), batch_dims=1),
    case("GatherND", rand((3, 4), bool), np.int64([[[1, 1]], [[2, 3]]])),
    case("GatherND", X, np.zeros((0, 2), np.int64), want=np.zeros((0, 2), np.float32)),
    out_of_range("GatherND", X, np.int64([[3, 3]]), index=3),
    case("GatherND", ROW, np.int64([[0, 0]]), error="too long"),
    case("GatherElements", X, rand((2, 5, 1), np.int64) % 8 - 4, axis=1),
    case("GatherElements", X, rand((3, 4, 3), np.int32) % 2, axis=-1),
    out_of_range("GatherElements", ROW, ints(-4), index=-4),
    case("GatherElements", X, np.zeros((1, 5, 1), np.int64), error="larger than the data on axis 1"),
)
def test_gather(node, provider):
    node.check(provider)


@cases(
    case("ScatterElements", X, np.int64([[[3], [-4]]]), rand((1, 2, 1)), axis=1),
    case("Scatter", ROW, np.int32([2]), floats(1), opset=9),
    *(
        case("ScatterElements", ROW, ints(0, -3, 2, 0), floats(2, 40, 3, -1), reduction=how)
        for how in ("add", "mul", "max", "min")
    ),
    case("ScatterElements", np.int8([100, 0]), ints(0, 0), np.int8([20, 20]), reduction="add", want=np.int8([-116, 0])),
    case("ScatterElements", ROW.astype(np.float16), ints(1, 1), np.float16([1, 2]), reduction="add"),
    case("ScatterElements", ROW, ints(0), floats(NAN), reduction="max", want=floats(NAN, 20, 30)),
    case(
        "ScatterElements",
        np.int8([-2, 100]),
        ints(0, 1),
        np.int8([-3, 100]),
        reduction="mean",
        opset=29,
        want=np.int8([-3, 100]),
    ),
    case("ScatterElements", ROW, ints(), floats()),
    out_of_range("ScatterElements", ROW, ints(3), floats(1), index=3),
    case("ScatterElements", ROW, ints(0), floats(1, 2), error="updates must have shape"),
    case("ScatterElements", ROW, ints(0), floats(1), reduction="sum", error="reduction cannot be 'sum'"),
    case("ScatterND", X, np.int64([[2, -1], [0, 1]]), rand((2, 2))),
    case("ScatterND", X, ints(1, 2, 0), np.float32(9)),
    *(
        case("ScatterND", X, np.int64([[1], [1], [0]]), rand((3, 4, 2), seed=1), reduction=how)
        for how in ("add", "min")
    ),
    case("ScatterND", ROW, np.zeros((2, 0), np.int64), np.ones((2, 3), np.float32), reduction="add", want=ROW + 2),
    out_of_range("ScatterND", ROW, np.int64([[-4]]), floats(1), index=-4),
    case("ScatterND", X, np.int64([[0]]), rand((1, 4)), error=r"updates must have shape \[1, 4, 2\]"),
)
def test_scatter(node, provider):
    node.check(provider)


@cases(
    case("TopK", X, ints(2), axis=1, outputs=2),
    case("TopK", X, opset=9, k=1, outputs=2),
    case("TopK", X.astype(np.float16), ints(3), axis=0, largest=0, outputs=2),
    *(case("TopK", rand((2, 300), np.int64), ints(40), largest=largest, outputs=2) for largest in (0, 1)),
    case("TopK", X, ints(0), outputs=2),
    case("TopK", floats(1, -NAN, INF, NAN), ints(3), want=(floats(NAN, NAN, INF), ints(1, 3, 2))),
    case("TopK", floats(0, -0.0, -1), ints(2), largest=0, want=(floats(-1, 0), ints(2, 0))),
    case("TopK", ints(INT64_MIN, 0, INT64_MAX), ints(3), want=(ints(INT64_MAX, 0, INT64_MIN), ints(2, 1, 0))),
    case("TopK", np.uint8([0, 255, 1]), ints(1), want=(np.uint8([255]), ints(1))),
    case("TopK", ROW, ints(4), outputs=2, error="k must be between 0 and"),
    case("NonZero", rand((3, 4, 5), bool)),
    case("NonZero", floats(0, -0.0, NAN, 2).astype(BFLOAT16)),
    case("NonZero", np.zeros((2, 2), np.int64)),
    case("NonZero", np.float32(3), want=np.zeros((0, 1), np.int64)),
    case("Compress", X, [False, True, True], axis=1),
    case("Compress", X, rand((9,), bool)),
    case("Compress", X, [False, False], axis=-1),
    *(case("Unique", rand((4, 9), np.int64), sorted=order, outputs=4) for order in (0, 1)),
    *(case("Unique", np.float32([[2, 1, 2, 1], [0, 5, 0, 3]]), axis=-1, sorted=order, outputs=4) for order in (0, 1)),
    case("Unique", floats(NAN, 1, NAN), want=(floats(1, NAN), ints(1, 0), ints(1, 0, 1), ints(1, 2))),
    case("Unique", floats(), want=(floats(), ints(), ints(), ints())),
)
def test_selection(node, provider):
    node.check(provider)
