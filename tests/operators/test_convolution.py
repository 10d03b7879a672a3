"""Conv and ConvTranspose."""

import numpy as np
import pytest

from onnx_gpu.errors import Fail
from tests.operators.node_cases import HALF_TYPES, case, cases
from tests.support import (
    CPU,
)
from tests.support import random_array as rand


def conv(x, w, channels=None, op_type="Conv", dtype=np.float32, **details):
    """With a bias of `channels` values, if that is given."""
    bias = [] if channels is None else [rand((channels,), dtype)]
    return case(op_type, rand(x, dtype), rand(w, dtype, seed=1), *bias, atol=2e-5, **details)


def transposed(x, w, channels=None, **details):
    return conv(x, w, channels, "ConvTranspose", **details)


@cases(
    conv((2, 3, 6, 7), (4, 3, 3, 3), 4, pads=[1, 1, 1, 1]),
    conv((2, 3, 6, 7), (4, 3, 3, 2), 4, pads=[0, 2, 1, 0], strides=[2, 1], dilations=[1, 2], constant=(1, 2)),
    conv((2, 8, 3, 5), (4, 8, 1, 1), 4, opset=7),
    conv((1, 4, 5, 5), (6, 2, 1, 1), group=2, strides=[2, 2], pads=[1, 0, 0, 1]),
    conv((2, 4, 6, 7), (4, 1, 3, 3), 4, group=4, pads=[1, 1, 1, 1]),
    conv((2, 4, 6, 7), (4, 1, 5, 3), group=4, pads=[2, 0, 1, 3], dilations=[1, 2]),
    conv((1, 4, 7, 7), (8, 1, 3, 3), 8, group=4, strides=[2, 1]),
    conv((2, 6, 11), (4, 3, 4), 4, group=2, dilations=[2], pads=[3, 1]),
    conv((2, 3, 11), (3, 1, 4), group=3, pads=[3, 0]),
    conv((1, 2, 4, 5, 3), (3, 2, 2, 3, 2), 3, strides=[1, 2, 1], pads=[1, 0, 1, 0, 1, 1]),
    *(
        conv((1, 2, 5, 6), (2, 2, 2, 3), auto_pad=mode, strides=[2, 2])
        for mode in ("SAME_UPPER", "SAME_LOWER", "VALID")
    ),
    conv((1, 1, 6), (1, 1, 1), auto_pad="SAME_UPPER", strides=[4]),
    conv((1, 1, 2, 2), (1, 1, 3, 3), pads=[4, 4, 4, 4]),
    conv((0, 3, 4, 4), (2, 3, 3, 3), 2),
    *(conv((1, 8, 5, 5), (8, 8, 3, 3), 8, dtype=half, opset=22, constant=(1, 2)) for half in HALF_TYPES),
    case("Conv", np.float64([[[1, 2, 4]]]), np.float64([[[1, 0.1]]]), want=np.float64([[[1.2, 2.4]]]), atol=0),
    conv((1, 3, 4, 4), (2, 2, 3, 3), error="channels of the input and of the weights differ", raises=Fail),
    conv((1, 4, 4, 4), (3, 2, 3, 3), group=2, error="group 2 does not divide"),
    conv((1, 1, 4, 4), (2, 1, 3, 3), 3, error="bias must have one value for each"),
    conv((1, 1, 4, 4), (1, 1, 3, 3), kernel_shape=[3], error="kernel_shape"),
    conv((1, 1, 4, 4), (1, 1, 3, 3), strides=[0, 1], error="strides must be"),
    conv((1, 1, 2, 2), (1, 1, 5, 5), error="does not fit"),
)
def test_conv(node, provider):
    node.check(provider)


@cases(
    transposed((2, 3, 4, 5), (3, 2, 3, 3), 2),
    transposed((1, 4, 3, 3), (4, 2, 2, 2), 2, strides=[2, 2], constant=(1, 2), opset=7),
    transposed((2, 4, 3, 4), (4, 3, 3, 2), 6, group=2, strides=[2, 3], pads=[1, 0, 2, 1], output_padding=[1, 2]),
    transposed((1, 3, 7), (3, 1, 4), group=3, strides=[2], dilations=[2], pads=[3, 3]),
    transposed((1, 2, 2, 3, 2), (2, 1, 2, 2, 3), strides=[1, 2, 2]),
    transposed((1, 1, 3), (1, 1, 1), 1, strides=[3]),
    *(transposed((1, 2, 3, 4), (2, 2, 3, 3), auto_pad=mode, strides=[2, 2]) for mode in ("SAME_UPPER", "SAME_LOWER")),
    transposed((1, 1, 3, 3), (1, 2, 3, 3), strides=[2, 2], output_shape=[6, 7]),
    transposed((1, 4, 3, 3), (4, 4, 3, 3), dtype=np.float16, strides=[2, 2]),
    # cuDNN cannot fuse this bias, so on CUDA the sum is rounded before it is added. Whole numbers are exact either way.
    case("ConvTranspose", *(rand(s, np.int8).astype(np.float16) for s in [(1, 4, 3, 3), (4, 4, 3, 3), (4,)])),
    transposed((0, 1, 3), (1, 2, 2), want=np.zeros((0, 2, 4), np.float32)),
    transposed((1, 3, 4), (2, 1, 3), error="channels of the input and of the weights differ"),
    transposed((1, 1, 2), (1, 1, 2), pads=[3, 3], error="negative size"),
)
def test_conv_transpose(node, provider):
    node.check(provider)


@pytest.mark.parametrize(
    "node",
    [
        conv((2, 16, 90, 100), (3, 16, 3, 3), pads=[1, 1, 1, 1]),
        conv((2, 40, 60, 70), (40, 1, 3, 3), group=40, pads=[1, 1, 1, 1]),
        conv((1, 2, 300, 310), (4, 1, 5, 5), group=2, strides=[2, 1]),
    ],
    ids=str,
)
def test_an_image_that_the_cpu_convolves_in_blocks(node):
    node.check(CPU)
