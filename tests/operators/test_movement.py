"""Operators that move elements, and those that make a tensor from a few numbers."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

from onnx_gpu.errors import Fail, InvalidArgument
from tests.operators.node_cases import INF, INT64_MAX, INT64_MIN, NAN, case, cases, floats, ints, strings
from tests.support import (
    BFLOAT16,
    CPU,
)
from tests.support import random_array as rand

X = rand((2, 3, 4))
ROW = ints(0, 1, 2, 3, 4)
NIBBLES = rand((2, 3), np.int8).astype(ml_dtypes.int4)


@cases(
    case("Identity", X),
    case("Shape", X, opset=7),
    case("Shape", X, start=-2, end=9),
    case("Shape", X, start=2, end=1),
    case("Shape", np.float32(1)),
    case("Size", X),
    case("Reshape", X, ints(0, -1)),
    case("Reshape", X, ints(4, -1, 2), constant=(1,)),
    case("Reshape", floats(1), ints()),
    case("Reshape", rand((0, 3)), ints(3, 0), allowzero=1),
    case("Reshape", X, opset=4, shape=[6, 4], want=X.reshape(6, 4)),
    case("Reshape", NIBBLES, ints(3, 2), want=NIBBLES.reshape(3, 2)),
    case("Reshape", X, ints(5, -1), error="cannot reshape", raises=Fail),
    case("Reshape", X, ints(-1, -1), error="only one size may be negative"),
    *(case("Flatten", X, axis=axis) for axis in (0, -1, 3)),
    case("Flatten", rand((2, 0, 3))),
    case("Flatten", X, axis=4, error="axis 4 is out of range"),
    case("Squeeze", rand((1, 3, 1))),
    case("Squeeze", rand((1, 3, 1)), ints(-1)),
    case("Squeeze", rand((1, 3, 1)), opset=11, axes=[0]),
    case("Squeeze", X, ints(0), error="cannot squeeze axis 0"),
    case("Unsqueeze", X, ints(-1, 0)),
    case("Unsqueeze", np.int64(3), opset=11, axes=[0]),
    case("Unsqueeze", X, ints(1, 1), error="twice"),
    case("Transpose", X),
    case("Transpose", X.astype(np.float16), perm=[1, 2, 0]),
    case("Transpose", rand((33, 65), np.uint8)),
    case("Transpose", NIBBLES, want=NIBBLES.T),
    case("Transpose", X, perm=[1, 0], error="not a permutation of 3 axes"),
    case("Expand", rand((3, 1)), ints(2, 1, 4)),
    case("Expand", X, ints(1)),
    case("Expand", np.True_, ints(0, 2)),
    case("Expand", X, ints(5), error="do not broadcast"),
)
def test_reshaping(node, provider):
    node.check(provider)


@cases(
    case("Concat", X, rand((2, 1, 4)), X, axis=-2),
    case("Concat", ints(1), ints(), ints(2**60 + 1, 3), axis=0),
    case("Concat", rand((2, 0)), rand((3, 0)), axis=0),
    case("Concat", X.astype(BFLOAT16), axis=2),
    case("Concat", X, rand((2, 2, 4)), axis=0, error="sizes on axis 1 differ"),
    case("Concat", X, X, axis=3, error="axis 3 is out of range"),
    case("Split", X, axis=-1, outputs=2, opset=13),
    case("Split", X, axis=1, split=[1, 2], outputs=2, opset=11),
    case("Split", X, ints(3, 0, 1), axis=2, outputs=3),
    case("Split", ROW, num_outputs=3, outputs=3),
    case("Split", ROW, outputs=2, opset=13, error="cannot split 5"),
    case("Split", ROW, ints(1, 1), outputs=2, error="does not divide 5"),
    case("Slice", X, opset=9, starts=[1, -3], ends=[100, -1], axes=[1, 2]),
    case("Slice", X, ints(0, 1), ints(1, INT64_MAX)),
    case("Slice", X, np.int32([-1]), np.int32([-9]), np.int32([-1]), np.int32([-2])),
    case("Slice", X, ints(3, 0), ints(0, 3), ints(2, 1), ints(-1, 2), constant=(1, 2, 3, 4)),
    case("Slice", ROW, ints(3), ints(1)),
    case("Slice", ROW, ints(-9), ints(INT64_MIN), None, ints(-1), want=ints(0)),
    case("Slice", ROW, ints(4), ints(INT64_MAX), None, ints(-1), want=ints()),
    case("Slice", ROW, ints(1), ints(5), None, ints(INT64_MAX), want=ints(1)),
    case("Slice", ROW, ints(0), ints(5), ints(0), ints(0), error="step cannot be 0"),
)
def test_joining_and_cutting(node, provider):
    node.check(provider)


@cases(
    case("ConstantOfShape", ints(2, 3)),
    case("ConstantOfShape", ints(), value=numpy_helper.from_array(ints(2**60 + 1))),
    case("ConstantOfShape", ints(2, 0), value=numpy_helper.from_array(np.array([True]))),
    case(
        "ConstantOfShape",
        ints(2),
        value=numpy_helper.from_array(np.array([-INF], BFLOAT16)),
        want=np.array([-INF, -INF], BFLOAT16),
    ),
    case("ConstantOfShape", ints(2, -1), error="negative size"),
    case("Range", *ints(10, 3, -3)),
    case("Range", *ints(3, 3, 1)),
    case("Range", *ints(2**60, 2**60 + 3, 1), want=ints(2**60, 2**60 + 1, 2**60 + 2)),
    case("Range", *np.int16([-30000, 30000, 25000]), want=np.int16([-30000, -5000, 20000])),
    case("Range", *floats(0.5, 2, 0.4)),
    case("Range", *np.float16([2048, 2054, 1]), opset=27, want=np.arange(2048, 2054).astype(np.float16)),
    case("Range", *ints(0, 1, 0), error="delta cannot be 0"),
    case("EyeLike", rand((3, 4)), k=1),
    case("EyeLike", rand((3, 2), np.int32), k=-1, dtype=TensorProto.DOUBLE),
    case("EyeLike", X, error="ank 2|2-dimensional"),
    case("OneHot", ints(0, -1, 3, -4), np.int64(3), floats(-1, 5)),
    case("OneHot", np.float32([[1.9, 0]]), floats(2), ints(0, 1), axis=1, want=np.int64([[[0, 1], [1, 0]]])),
    case("OneHot", ints(-1, 1), np.int64(2), ints(0, 1), opset=9, want=np.int64([[0, 0], [0, 1]])),
    case("OneHot", ints(0), np.int64(0), floats(0, 1), error="depth must be positive"),
)
def test_generator(node, provider):
    node.check(provider)


@cases(
    *(case("Pad", X, ints(0, 2, 1, 1, 0, 3), mode=mode) for mode in ("constant", "edge", "reflect", "wrap")),
    case("Pad", X, opset=10, pads=[0, 1, 0, 0, -1, 2], value=1.5),
    case("Pad", X.astype(np.float16), ints(1, 2), np.float16(7), ints(-1)),
    case("Pad", ROW, ints(-2, 2), mode="reflect", want=ints(2, 3, 4, 3, 2)),
    case("Pad", ints(1, 2), ints(3, 3), mode="wrap", want=ints(2, 1, 2, 1, 2, 1, 2, 1)),
    case("Pad", ints(), ints(1, 1), np.int64(9), want=ints(9, 9)),
    case("Pad", ROW, ints(5, 0), mode="reflect", error="reflecting pad must be smaller"),
    case("Pad", ints(), ints(1, 0), mode="edge", error="no element"),
    case("Pad", ROW, ints(-3, -3), error="negative size"),
    case("Pad", X, ints(1, 1), error="pads must have 6 values"),
    case("CenterCropPad", X, ints(6, 1), axes=[1, -1]),
    case("Tile", X, ints(2, 1, 3)),
    case("Tile", X, ints(1, 0, 1)),
    case("Tile", X, ints(2), error="repeats must be 3 values"),
    *(case("DepthToSpace", rand((2, 8, 2, 3)), blocksize=2, mode=mode) for mode in ("DCR", "CRD")),
    case("DepthToSpace", rand((1, 6, 2, 2)), blocksize=2, error="does not divide 6 channels"),
    case("SpaceToDepth", rand((2, 2, 4, 6)), blocksize=2),
    case(
        "SpaceToDepth",
        np.arange(8).reshape(1, 2, 2, 2),
        blocksize=2,
        mode="CRD",
        opset=28,
        want=np.arange(8).reshape(1, 8, 1, 1),
    ),
    case("Trilu", X),
    case("Trilu", X, np.int64(-1), upper=0),
    case("Trilu", np.full((2, 2), NAN, np.float32), want=np.float32([[NAN, NAN], [0, NAN]])),
    case("Trilu", X, np.int64(INT64_MIN), want=X),
    case("ReverseSequence", X, ints(2, 1, 2)),
    case("ReverseSequence", X, ints(3, 2), batch_axis=0, time_axis=1),
    case("ReverseSequence", X, ints(1, 3, 1), error="3 is out of range", raises=InvalidArgument),
)
def test_padding_and_rearranging(node, provider):
    node.check(provider)


@pytest.mark.parametrize(
    "node",
    [
        case("Concat", strings("a"), strings("", "é"), axis=0),
        case("Expand", strings("a"), ints(2, 2)),
        case("Gather", strings("a", "b"), np.int64(-1)),
        case("Equal", strings("a", "b"), strings("b")),
        case("Where", [True, False], strings("a", "b"), strings("c")),
        case("Pad", strings("a"), ints(1, 0), want=strings("", "a")),
        case("Trilu", strings(["a", "b"], ["c", "d"]), want=strings(["a", "b"], ["", "d"])),
        case("OneHot", ints(1), np.int64(2), strings("off", "on"), want=strings(["off", "on"])),
        case("ScatterND", strings("a", "b"), ints(1), np.array("c", object), want=strings("a", "c")),
        case("NonZero", strings("", "a"), want=np.int64([[1]])),
        case("Unique", strings(["b", "a"], ["a", "z"], ["b", "a"]), axis=0, want=strings(["a", "z"], ["b", "a"])),
    ],
    ids=str,
)
def test_strings(node):
    node.check(CPU)
