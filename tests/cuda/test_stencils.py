"""Which operators join the kernel of a depthwise convolution."""

import pytest

from tests.cuda.test_convolution import DEPTHWISE, DEPTHWISE_WEIGHTS, GEMM, MAP, ROW, launch_names, run

pytestmark = pytest.mark.cuda

BOUNDS = {"zero": 0.0, "half": 0.5, "one": 1.0}


def launches_after_the_first_convolution(tail):
    return launch_names(run(f"{DEPTHWISE}  {tail}", (2, 8, 6, 6), **DEPTHWISE_WEIGHTS))[2:]


@pytest.mark.parametrize(
    "tail",
    [
        "c = Cos (d)  y = Softsign (c)",
        "a = Abs (d)  s = Sqrt (a)  y = Atan (s)",
        "g = Greater (d, p)  y = Where (g, d, p)",
        "s = Shape (d)  e = Expand (d, s)  y = Mean (e, p)",
    ],
)
def test_whatever_is_pointwise_joins(tail):
    assert launches_after_the_first_convolution(tail) == [MAP]


@pytest.mark.parametrize(
    ("tail", "rest"),
    [
        ("y = Transpose <perm = [0, 1, 3, 2]> (d)", [MAP]),
        ("y = Softmax <axis = 1> (d)", [ROW]),
        ("c = Cos (d)  y = Conv (c, first)", [GEMM, MAP]),
    ],
)
def test_a_result_of_the_same_shape_need_not_be_pointwise(tail, rest):
    assert launches_after_the_first_convolution(tail) == [MAP, *rest]


@pytest.mark.parametrize("window", ["pads = [2, 2, 2, 2]", "pads = [0, 1, 3, 2], strides = [2, 1], dilations = [1, 2]"])
@pytest.mark.parametrize(
    ("activation", "maps"),
    [
        ("a = HardSwish (p)", 1),
        ("a = Clip (p, zero, one)", 1),
        ("a = LeakyRelu (p)", 1),
        ("a = Clip (p, half, one)", 2),  # the padding would not be 0
        ("a = Tanh (p)", 2),
    ],
)
def test_a_cheap_activation_before_it_is_applied_to_each_tap(activation, maps, window):
    numbers = "  ".join(f"{name} = Constant <value_float = {x}> ()" for name, x in BOUNDS.items())
    nodes = f"{numbers}  p = Conv (x, mixing)  {activation}  y = Conv <group = 12, {window}> (a, taps)"
    names = launch_names(run(nodes, (2, 8, 7, 11), mixing=(12, 8, 1, 1), taps=(12, 1, 5, 5)))
    assert names[names.index(GEMM) + 1 :] == [MAP] * maps
