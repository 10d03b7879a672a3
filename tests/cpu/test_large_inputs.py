"""Paths that only sizes beyond a threshold reach."""

import numpy as np
import pytest

from tests.support import CPU, assert_same, node_model, run_node, run_onnxruntime
from tests.support import random_array as rand


@pytest.mark.parametrize(
    ("x", "w", "attributes"),
    [
        ((2, 16, 70, 61), (8, 16, 3, 3), {"pads": [1, 0, 2, 1]}),
        ((1, 16, 140, 90), (8, 8, 3, 2), {"group": 2, "strides": [2, 1], "dilations": [1, 3]}),
        ((2, 24, 40, 37), (24, 1, 3, 3), {"group": 24, "pads": [1, 1, 1, 1]}),
        ((1, 24, 60, 57), (48, 1, 5, 3), {"group": 24, "dilations": [2, 1]}),
        ((2, 24, 60, 57), (24, 1, 3, 3), {"group": 24, "strides": [2, 2], "auto_pad": "SAME_UPPER"}),
        ((2, 6, 9000), (6, 1, 5), {"group": 6, "pads": [4, 0]}),
        ((1, 4, 20, 20, 20), (4, 1, 3, 2, 3), {"group": 4, "pads": [1, 0, 1, 1, 1, 0]}),
    ],
)
def test_a_convolution_in_blocks(x, w, attributes):
    pytest.importorskip("onnxruntime")
    inputs = [rand(x[::-1]).T, rand(w), rand(w[:1])]
    want = run_onnxruntime(*node_model("Conv", inputs, **attributes))
    assert_same(run_node(CPU, "Conv", inputs, **attributes), want, atol=5e-5)


@pytest.mark.parametrize("length", [1, 48, 49, 1024, 1025])
@pytest.mark.parametrize(("op_type", "reduce"), [("ReduceSum", np.sum), ("ReduceMax", np.max)])
def test_rows_of_any_length_keep_nan_and_infinity_to_themselves(op_type, reduce, length):
    x = rand((2, 3, length))
    x[0, 1, 0], x[1, 0, -1], x[1, 2] = np.nan, np.inf, -np.inf
    want = reduce(x.astype(np.float64), -1, keepdims=True).astype(np.float32)
    assert_same(run_node(CPU, op_type, [x, np.array([-1])]), [want], atol=2e-5)
