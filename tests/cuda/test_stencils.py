"""Which operators join the kernel of a depthwise convolution."""

import pytest

from tests.cuda.test_convolution import DEPTHWISE, DEPTHWISE_WEIGHTS, GEMM, MAP, ROW, launch_names, run

pytestmark = pytest.mark.cuda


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
