"""Pools."""

import numpy as np

from onnx_gpu.errors import InvalidArgument
from tests.operators.node_cases import NAN, case, cases, floats, ints
from tests.support import (
    BFLOAT16,
)
from tests.support import random_array as rand

X = rand((2, 3, 6, 7))
ROW = floats(1, 2, 3, 4, 5).reshape(1, 1, 5)


def row(*values, dtype=np.float32):
    return np.array([[values]], dtype)


@cases(
    *(
        each
        for op in ("MaxPool", "AveragePool")
        for each in (
            case(op, X, kernel_shape=[2, 2], strides=[2, 2], opset=7),
            case(op, X, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 0, 1, 2], ceil_mode=1),
            case(op, X, kernel_shape=[2, 3], dilations=[2, 1]),
            case(op, X, kernel_shape=[2, 3], strides=[1, 2], auto_pad="SAME_LOWER"),
            case(op, rand((1, 2, 50)), kernel_shape=[20], strides=[7]),
            case(op, rand((1, 2, 3, 4, 5), np.float16), kernel_shape=[2, 2, 3]),
            case(op, rand((0, 2, 4)), kernel_shape=[2]),
            case(op, X, kernel_shape=[2], error="kernel_shape must be 2 values"),
        )
    ),
    case(
        "MaxPool",
        row(-128, -5, dtype=np.int8),
        kernel_shape=[2],
        pads=[1, 1],
        want=(row(-128, -5, -5, dtype=np.int8), row(0, 1, 1, dtype=np.int64)),
    ),
    *(
        case(
            "MaxPool",
            rand((2, 2, 4, 5), np.int8).astype(np.float32),
            kernel_shape=[3, 2],
            pads=[1, 1, 0, 0],
            storage_order=order,
            outputs=2,
        )
        for order in (0, 1)
    ),
    case("MaxPool", row(1, NAN, 2, 3), kernel_shape=[2], want=row(NAN, NAN, 3)),
    case("MaxPool", ROW, kernel_shape=[2], dilations=[2], auto_pad="SAME_UPPER", want=row(2, 3, 4, 5, 4)),
    case("MaxPool", ROW, kernel_shape=[2], strides=[2], pads=[1, 1], ceil_mode=1, want=row(1, 3, 5)),
    case("MaxPool", ROW, kernel_shape=[2], strides=[2], auto_pad="VALID", ceil_mode=1, want=row(2, 4, 5)),
    case("AveragePool", X, kernel_shape=[3, 3], pads=[1, 1, 2, 0], count_include_pad=1),
    case(
        "AveragePool",
        ROW,
        kernel_shape=[3],
        strides=[2],
        pads=[1, 0],
        ceil_mode=1,
        count_include_pad=1,
        want=row(1, 3, 4.5),
    ),
    *(case(op, rand(shape)) for op in ("GlobalAveragePool", "GlobalMaxPool") for shape in ((2, 3, 6, 7), (1, 2, 9))),
    case("GlobalAveragePool", np.full((1, 1, 70, 70), 20, np.float16), want=np.full((1, 1, 1, 1), 20, np.float16)),
    case("GlobalMaxPool", X.astype(BFLOAT16), opset=22),
)
def test_max_and_average_pool(node, provider):
    node.check(provider)


@cases(
    case("LpPool", X, kernel_shape=[2, 3], pads=[1, 0, 0, 1]),
    case("LpPool", X, kernel_shape=[2, 2], strides=[2, 2], p=3, ceil_mode=1),
    case("GlobalLpPool", X, p=1),
    case("MaxUnpool", row(5, 6), row(1, 2, dtype=np.int64), kernel_shape=[2], strides=[2], want=row(0, 5, 6, 0)),
    case(
        "MaxUnpool",
        row(5, 6),
        row(1, 4, dtype=np.int64),
        ints(1, 1, 5),
        kernel_shape=[2],
        strides=[2],
        want=row(0, 5, 0, 0, 6),
    ),
    case(
        "MaxUnpool",
        row(5),
        row(2, dtype=np.int64),
        kernel_shape=[2],
        error="index 2 is out of range",
        raises=InvalidArgument,
    ),
)
def test_other_pool(node, provider):
    node.check(provider)
