"""Elementwise operators of one, two or more inputs."""

import math

import ml_dtypes
import numpy as np
import scipy.special

from onnx_gpu.errors import Fail, InvalidGraph
from tests.operators.node_cases import HALF_TYPES, INF, INT64_MIN, NAN, case, cases, floats, ints
from tests.support import (
    BFLOAT16,
    assert_same,
    on_both_providers,
    run_node,
)
from tests.support import random_array as rand

X = rand((3, 5))
SPECIAL = floats(NAN, INF, -INF, 0, -0.0, 1, -1, 100, -100)


@cases(
    *(case(op, rand((2, 1, 5)), rand((3, 1), seed=1)) for op in ("Add", "Sub", "Mul", "Div")),
    case("Add", np.float32(2), np.float32(3)),
    case("Add", rand((0, 3)), rand((1, 3))),
    case("Mul", np.float32(2), floats(3), opset=7),
    case("Sub", rand((4,), np.float64), rand((3, 4), np.float64)),
    *(case("Div", X.astype(half), rand((5,), half)) for half in HALF_TYPES),
    case("Add", np.int8([127, -128]), np.int8([1, -1]), want=np.int8([-128, 127])),
    case("Sub", np.uint16([0, 5]), np.uint16([1, 2]), want=np.uint16([65535, 3])),
    case("Mul", ints(2**40 + 1), ints(2**20 + 1), want=ints((2**40 + 1) * (2**20 + 1))),
    case("Div", ints(7, -7, 7, -7, 2**60 + 2), ints(2, 2, -2, -2, 2), want=ints(3, -3, -3, 3, 2**59 + 1)),
    case("Div", np.int32([5, -5, 0, -(2**31)]), np.int32([0, 0, 0, -1]), want=np.int32([0, 0, 0, -(2**31)])),
    case("Div", np.uint8([255, 9]), np.uint8([2, 0]), want=np.uint8([127, 0])),
    case("Div", floats(1, -1, 0), floats(0), want=floats(INF, -INF, NAN)),
    case(
        "Add",
        np.zeros((2, 3, 2), np.float32),
        floats(1, 2, 3),
        opset=6,
        broadcast=1,
        axis=1,
        want=np.float32([[[1, 1], [2, 2], [3, 3]]] * 2),
    ),
    case("Add", rand((2, 3)), rand((4,)), error=r"\[2, 3\] and \[4\] do not broadcast", raises=Fail),
    case("Add", X, X.astype(np.float64), error="must be tensor.float.", raises=InvalidGraph),
)
def test_arithmetic(node, provider):
    node.check(provider)


@cases(
    *(case("Pow", X, np.float32(power)) for power in (2, 3, -1, 0.5)),
    case("Pow", floats(2, 3), np.float32([[2]])),
    case("Pow", np.abs(X), rand((5,)), opset=7),
    case("Pow", floats(-2, -1, 2), ints(3, 2**24 + 1, -2), want=floats(-8, -1, 0.25)),
    case("Pow", X.astype(np.float16), np.float16(2)),
    case("Pow", ints(3, -3, 0), ints(39, 3, 0), want=ints(3**39, -27, 1)),
    case("Pow", np.int32([2, 1, -1, -1]), ints(-1, -5, -3, -2), want=np.int32([0, 1, -1, 1])),
    case("Pow", np.int32([9, 10, 2]), floats(0.5, 0.5, 40), want=np.int32([3, 3, 2**31 - 1])),
)
def test_power(node, provider):
    node.check(provider)


@cases(
    *(case(op, X) for op in ("Cos", "Erf", "Exp", "Neg", "Reciprocal", "Sigmoid", "Sin", "Sqrt", "Tanh")),
    case("Erf", SPECIAL, want=floats(NAN, 1, -1, 0, 0, math.erf(1), math.erf(-1), 1, -1)),
    case("Sigmoid", SPECIAL, want=scipy.special.expit(SPECIAL)),
    case("Tanh", SPECIAL, want=np.tanh(SPECIAL)),
    case("Erf", np.float32(0.3)),
    case("Erf", rand((0, 2))),
    case("Erf", np.float64([0.3, -2]), want=np.float64([math.erf(0.3), math.erf(-2)]), atol=0),
    case("Sin", floats(1e4, -31415.9)),
    case("Neg", np.int8([-128, 5]), want=np.int8([-128, -5])),
    *(case(op, X.astype(half)) for op in ("Erf", "Exp") for half in HALF_TYPES),
    case("IsNaN", SPECIAL),
    case("IsNaN", SPECIAL.astype(BFLOAT16)),
    case("IsNaN", floats(NAN, 1).astype(ml_dtypes.float8_e4m3fnuz), want=np.array([True, False])),
    *(
        case(op, X)
        for op in (
            "Abs",
            "Acos",
            "Acosh",
            "Asin",
            "Asinh",
            "Atan",
            "Atanh",
            "Ceil",
            "Cosh",
            "Floor",
            "Log",
            "Sinh",
            "Tan",
        )
    ),
    case("Log1p", floats(1e-10, -1, 1), opset=29, want=floats(1e-10, -INF, math.log(2)), atol=0),
    case("Expm1", floats(1e-10, -INF), opset=29, want=floats(1e-10, -1), atol=0),
    case("Abs", np.int8([-128, -3]), want=np.int8([-128, 3])),
    case("Sign", SPECIAL, want=floats(NAN, 1, -1, 0, 0, 1, -1, 1, -1)),
    case("Sign", rand((7,), np.int16)),
    case("Round", floats(0.5, 1.5, 2.5, -2.5, 2.6).astype(BFLOAT16), opset=22),
    case("IsInf", SPECIAL, detect_negative=0),
    case("IsInf", SPECIAL.astype(np.float16), detect_positive=0),
    case("IsInf", floats(INF, 1).astype(ml_dtypes.float8_e5m2), want=np.array([True, False])),
    case("Not", rand((5,), bool)),
    case("BitwiseNot", rand((5,), np.uint16)),
)
def test_function_of_one_input(node, provider):
    node.check(provider)


@on_both_providers
def test_erf_is_accurate_over_its_whole_range(provider):
    x = np.concatenate([np.linspace(-6, 6, 70001), np.geomspace(1e-30, 1, 300)]).astype(np.float32)
    assert_same(
        run_node(provider, "Erf", [x]), [scipy.special.erf(x.astype(float)).astype(np.float32)], rtol=6e-7, atol=0
    )


@on_both_providers
def test_round_keeps_the_sign_of_zero(provider):
    (rounded,) = run_node(provider, "Round", [floats(-0.4, -0.0, 0.4)])
    assert np.signbit(rounded).tolist() == [True, True, False]


@cases(
    *(
        case(op, floats(NAN, 1, 2, 0)[:, None], floats(NAN, 1, -0.0))
        for op in ("Equal", "GreaterOrEqual", "LessOrEqual", "Greater", "Less")
    ),
    case("Equal", ints(2**60, 2**60 + 1), ints(2**60)),
    case("Equal", rand((5,), bool), np.True_),
    case("GreaterOrEqual", X.astype(BFLOAT16), X[0].astype(BFLOAT16)),
    case("Less", np.uint64([2**63, 1]), np.uint64(2), want=np.array([False, True])),
    *(case(op, rand((4, 1), bool), rand((6,), bool)) for op in ("And", "Or", "Xor")),
    case("Where", rand((3, 1), bool), X, np.float32(-INF)),
    case("Where", np.False_, ints(1, 2), np.int64(2**60 + 1)),
    case("Where", [True, False], np.int8([1, 2]), np.int8([3, 4]), want=np.int8([1, 4])),
    case("Where", [False, True], floats(NAN, 1).astype(BFLOAT16), floats(2, INF).astype(BFLOAT16)),
    case("Where", rand((2,), bool), X, X, error="do not broadcast"),
)
def test_comparison_and_selection(node, provider):
    node.check(provider)


@cases(
    *(case(op, X, rand((5,)), rand((2, 1, 1))) for op in ("Max", "Min", "Sum", "Mean")),
    case("Max", X),
    case("Max", floats(NAN, 1), floats(1, NAN), want=floats(NAN, NAN)),
    case("Min", floats(NAN, 1), floats(1, NAN), want=floats(NAN, NAN)),
    case("Max", ints(2**60, -1), ints(2**60 + 1, -2), want=ints(2**60 + 1, -1)),
    case("Min", np.uint8([200, 1]), np.uint8(7), want=np.uint8([7, 1])),
    case("Mean", *[np.float16([60000])] * 3, want=np.float16([60000])),
    case("Max", X, X, rand((4,)), error="do not broadcast"),
)
def test_any_number_of_inputs(node, provider):
    node.check(provider)


@cases(
    case("Mod", ints(7, -7, 7, -7, 5, INT64_MIN), ints(3, 3, -3, -3, 0, -1), want=ints(1, 2, -2, -1, 0, 0)),
    case("Mod", np.int8([7, -7, 7, 5]), np.int8([3, 3, -3, 0]), fmod=1, want=np.int8([1, -1, 1, 0])),
    case("Mod", X * 9, rand((5,)), fmod=1),
    case("Mod", floats(-1, 1, 1, INF), floats(3, -INF, 0, 2), opset=28, want=floats(2, -INF, NAN, NAN)),
    case("BitShift", np.uint8([255, 1, 1]), np.uint8([1, 7, 8]), direction="LEFT", want=np.uint8([254, 128, 0])),
    case(
        "BitShift",
        np.int32([-8, -8, 8, 8]),
        np.int32([1, 32, -1, 2]),
        direction="RIGHT",
        opset=28,
        want=np.int32([-4, -1, 0, 2]),
    ),
    case("BitShift", np.uint8([1]), np.uint8([1]), direction="left", error="LEFT or RIGHT"),
    *(case(op, rand((3, 4), np.int32), rand((4,), np.int32)) for op in ("BitwiseAnd", "BitwiseOr", "BitwiseXor")),
)
def test_remainders_and_bits(node, provider):
    node.check(provider)
