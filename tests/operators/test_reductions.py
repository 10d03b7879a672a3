"""Reductions, running sums, and the softmax family."""

import math

import numpy as np

from tests.operators.node_cases import INF, NAN, case, cases, floats, ints
from tests.support import (
    BFLOAT16,
)
from tests.support import random_array as rand

X = rand((3, 4, 5))
EMPTY = rand((2, 0))


@cases(
    *(
        each
        for op in ("ReduceMean", "ReduceSum", "ReduceMax")
        for each in (
            case(op, X),
            case(op, X, opset=11, axes=[-1]),
            case(op, X, ints(2, 0), keepdims=0),
            case(op, X, ints(), noop_with_empty_axes=1),
            case(op, np.float32(3)),
            case(op, rand((2, 1031), np.float16), ints(1), constant=(1,)),
        )
    ),
    case("ReduceSum", EMPTY, ints(1), keepdims=0, want=floats(0, 0)),
    case("ReduceSum", EMPTY, ints(0), keepdims=0, want=floats()),
    case("ReduceSum", ints(2**60, 1), want=ints(2**60 + 1)),
    case("ReduceSum", np.ones(4096, BFLOAT16), want=np.array([4096], BFLOAT16)),
    case("ReduceSum", np.ones((70000, 2), np.float32), ints(0), keepdims=0, want=floats(70000, 70000)),
    case(
        "ReduceMean", np.int32([[-7, 0], [2**31 - 1, 2**31 - 1]]), ints(1), keepdims=0, want=np.int32([-3, 2**31 - 1])
    ),
    case("ReduceMean", rand((2, 3), np.float64), ints(0)),
    case("ReduceMax", EMPTY, ints(1), keepdims=0, want=floats(-INF, -INF)),
    case("ReduceMax", EMPTY.astype(np.int8), keepdims=0, want=np.int8(-128)),
    case("ReduceMax", np.float32([[NAN, 1], [1, NAN]]), ints(1), keepdims=0, want=floats(NAN, NAN)),
    case("ReduceMax", [[False, True], [False, False]], ints(1), keepdims=0, want=np.array([True, False])),
    case("ReduceSum", X, ints(3), error="axis 3 is out of range for rank 3"),
)
def test_common_reduction(node, provider):
    node.check(provider)


@cases(
    *(
        case(f"Reduce{kind}", np.abs(X) if kind == "LogSum" else X, ints(1))
        for kind in ("Min", "Prod", "L1", "L2", "LogSum", "LogSumExp", "SumSquare")
    ),
    case("ReduceMin", EMPTY.astype(np.uint8), keepdims=0, want=np.uint8(255)),
    case("ReduceProd", EMPTY, keepdims=0, want=np.float32(1)),
    case("ReduceProd", ints(2**30 + 1, 2**30 + 1), opset=11, want=ints((2**30 + 1) ** 2)),
    case("ReduceL1", floats(-2), noop_with_empty_axes=1, want=floats(2)),
    case("ReduceL2", np.int32([50000, 50000]), want=np.int32([70710])),
    case("ReduceL2", np.float16([300, 400]), want=np.float16([500])),
    case(
        "ReduceLogSumExp",
        np.float32([[1000, 1000], [-INF, -INF], [INF, 0]]),
        ints(1),
        keepdims=0,
        want=floats(1000 + math.log(2), -INF, INF),
    ),
    case("ReduceLogSumExp", EMPTY, keepdims=0, want=np.float32(-INF)),
    *(
        case(op, rand((4, 40), np.int32), axis=-1, select_last_index=last)
        for op in ("ArgMax", "ArgMin")
        for last in (0, 1)
    ),
    case("ArgMax", X.astype(BFLOAT16), keepdims=0),
    *(case(op, floats(1, NAN, INF, NAN, -INF), want=ints(1)) for op in ("ArgMax", "ArgMin")),
    case("ArgMax", EMPTY, axis=1, error="no element"),
)
def test_other_reduction(node, provider):
    node.check(provider)


@cases(
    *(
        case("CumSum", X, np.int64(1), exclusive=exclusive, reverse=reverse)
        for exclusive in (0, 1)
        for reverse in (0, 1)
    ),
    case("CumSum", rand((2, 1500), np.int64), np.int32(-1)),
    case("CumSum", EMPTY, np.int64(1), exclusive=1),
    case("CumSum", floats(1, INF, 1), np.int64(0), exclusive=1, want=floats(0, 1, INF)),
    case("CumSum", X, np.int64(3), error="axis 3 is out of range"),
    case("CumProd", ints(2, 0, 3, 4), np.int64(0), exclusive=1, reverse=1, opset=26, want=ints(0, 12, 4, 1)),
    case(
        "LogCumSumExp",
        floats(-INF, 1000, 1000, INF, NAN),
        opset=29,
        want=floats(-INF, 1000, 1000 + math.log(2), INF, NAN),
    ),
)
def test_running_reduction(node, provider):
    node.check(provider)


@cases(
    *(
        each
        for op in ("Softmax", "LogSoftmax", "Hardmax")
        for each in (case(op, X), case(op, X, axis=0), case(op, X, opset=11))
    ),
    case("Softmax", X, opset=11, axis=-1),
    case("Softmax", X * 1e4),
    case("Softmax", rand((2, 1031), np.float16)),
    case("Softmax", X.astype(BFLOAT16), axis=1),
    case("Softmax", X.astype(np.float64)),
    case("Softmax", EMPTY),
    case("Softmax", np.float32([[0, -INF], [-INF, -INF], [NAN, 0]]), want=np.float32([[1, 0], [NAN, NAN], [NAN, NAN]])),
    case("Softmax", X, axis=3, error="axis 3 is out of range"),
    case("LogSoftmax", floats(0, -30, -INF), want=floats(-math.exp(-30), -30, -INF), atol=0),
    case("LogSoftmax", floats(5, 5), want=np.log(floats(0.5, 0.5))),
    case("Hardmax", floats(1, 3, 3), want=floats(0, 1, 0)),
)
def test_softmax_family(node, provider):
    node.check(provider)
