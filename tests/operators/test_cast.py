"""Cast, CastLike and BitCast."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

from onnx_gpu.errors import InvalidGraph
from tests.operators.node_cases import HALF_TYPES, INF, INT64_MAX, NAN, case, cases, floats, ints, strings
from tests.support import (
    BFLOAT16,
    CPU,
    on_both_providers,
    run_node,
)
from tests.support import random_array as rand

EDGES = floats(NAN, INF, -INF, 1e30, -1e30, 2.9, -2.9)


def cast(x, want, opset=25, **attributes):
    return case("Cast", x, to=helper.np_dtype_to_tensor_dtype(want.dtype), want=want, opset=opset, atol=0, **attributes)


def saturated(dtype):
    limits = ml_dtypes.iinfo(dtype)
    low, high = int(limits.min), int(limits.max)
    return np.array([0, high, low, high, low, min(2, high), max(-2, low)], dtype)


@cases(
    *(
        cast(EDGES, saturated(dtype))
        for dtype in (
            np.int8,
            np.uint8,
            np.int16,
            np.int32,
            np.uint32,
            np.int64,
            np.uint64,
            ml_dtypes.int4,
            ml_dtypes.uint2,
        )
    ),
    cast(np.float16([65504, -INF, NAN]), np.int16([32767, -32768, 0])),
    cast(np.float64(2.0**63), np.array(INT64_MAX)),
    cast(ints(200, -129, 2**40 + 3), np.int8([-56, 127, 3])),
    cast(np.int8([-1]), np.uint64([2**64 - 1])),
    cast(np.int32([8, -9, 23]), np.array([-8, 7, 7], ml_dtypes.int4)),
    cast(np.array([-8, 7], ml_dtypes.int4), np.array([8, 7], ml_dtypes.uint4)),
    cast(np.array([-2, 1], ml_dtypes.int2), floats(-2, 1)),
    cast(floats(0, -0.0, 1e-40, NAN), np.array([False, False, True, True])),
    cast(ints(0, 2**32), np.array([False, True])),
    cast(np.array([True, False]), floats(1, 0).astype(BFLOAT16)),
    cast(floats(1e5, -1e5), np.float16([INF, -INF])),
    cast(rand((0, 3)), np.zeros((0, 3), np.int64), opset=7),
    case("Cast", floats(1.5), opset=5, to="INT32", want=np.int32([1])),
    case("CastLike", floats(1.5, -300), np.int8([0, 0, 0]), want=np.int8([1, -128])),
    case("Cast", floats(1), to=99, error="99", raises=InvalidGraph),
)
def test_cast(node, provider):
    node.check(provider)


@cases(
    cast(floats(1e6, -INF, NAN, 1.06), floats(448, -448, NAN, 1).astype(ml_dtypes.float8_e4m3fn)),
    cast(floats(1e6, -INF, 1.07), floats(NAN, NAN, 1.125).astype(ml_dtypes.float8_e4m3fn), saturate=0),
    cast(floats(1e6, INF), floats(240, 240).astype(ml_dtypes.float8_e4m3fnuz)),
    cast(floats(1e6, -INF), floats(INF, -INF).astype(ml_dtypes.float8_e5m2), saturate=0),
    cast(floats(INF, 2).astype(ml_dtypes.float8_e5m2), floats(57344, 2).astype(ml_dtypes.float8_e5m2)),
    cast(floats(448, 0.5).astype(ml_dtypes.float8_e4m3fn), np.int8([127, 0])),
    cast(floats(100, 2.5, -0.3), floats(6, 2, -0.5).astype(ml_dtypes.float4_e2m1fn)),
    *(
        cast(
            floats(1, 1.25, 1.5, 0, INF),
            floats(*powers, 2.0**-127, 2.0**127).astype(ml_dtypes.float8_e8m0fnu),
            round_mode=mode,
        )
        for mode, powers in (("up", (1, 2, 2)), ("down", (1, 1, 1)), ("nearest", (1, 1, 2)))
    ),
    cast(floats(0, INF, 4), floats(NAN, NAN, 4).astype(ml_dtypes.float8_e8m0fnu), saturate=0),
)
def test_cast_of_8_bit_and_smaller_floats(node, provider):
    node.check(provider)


@on_both_providers
@pytest.mark.parametrize("half", HALF_TYPES, ids=str)
def test_a_double_near_a_tie_is_rounded_once(provider, half):
    unit = float(ml_dtypes.finfo(half).eps)
    x = np.float64([1 + unit / 2 + 1e-12, 1 + unit / 2, 1 + 3 * unit / 2 - 1e-12, -1 - unit / 2 - 1e-12])
    (rounded,) = run_node(provider, "Cast", [x], to=helper.np_dtype_to_tensor_dtype(half))
    assert rounded.astype(float).tolist() == [1 + unit, 1, 1 + unit, -1 - unit]


@pytest.mark.parametrize(
    "node",
    [
        cast(floats(0.1, 1e20, 3, NAN, -INF), strings("0.1", "1e+20", "3", "NaN", "-INF")),
        cast(np.uint64([2**64 - 1]), strings("18446744073709551615")),
        cast(np.array(True), np.array("1", object)),
        cast(strings("1e-2", "+inf", "nAn"), floats(0.01, INF, NAN)),
        cast(strings("-9007199254740993", "100.5"), ints(-9007199254740993, 100)),
        cast(strings("0", "2"), np.array([False, True])),
        case("Cast", strings("twelve"), to=TensorProto.FLOAT, error="'twelve' is not a number"),
    ],
    ids=str,
)
def test_cast_of_strings(node):
    node.check(CPU)


@cases(
    case("BitCast", floats(1, -0.0), opset=26, to=TensorProto.UINT32, want=np.uint32([0x3F800000, 0x80000000])),
    case("BitCast", np.int16(0x3F80), opset=26, to=TensorProto.BFLOAT16, want=np.array(1, BFLOAT16)),
    case(
        "BitCast",
        np.array([-1, 3], ml_dtypes.int4),
        opset=26,
        to=TensorProto.UINT4,
        want=np.array([15, 3], ml_dtypes.uint4),
    ),
    case("BitCast", floats(1), opset=26, to=TensorProto.INT64, error="width"),
)
def test_bit_cast(node, provider):
    node.check(provider)
