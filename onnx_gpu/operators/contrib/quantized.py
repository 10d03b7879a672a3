"""Operators on linearly quantised tensors. Most dequantise, apply a standard operator, and quantise again."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx_gpu.ir.types import onnx_dtype
from onnx_gpu.operators.contrib.body import Body, Value
from onnx_gpu.operators.contrib.definition import BYTES, INT, INTS, Required, define
from onnx_gpu.operators.contrib.linear import CONVOLUTION

_UNARY = "X:T X_scale:float X_zero_point?:T Y_scale:float Y_zero_point?:T -> Y:T"
_BINARY = "A:T A_scale:float A_zero_point?:T B:T B_scale:float B_zero_point?:T C_scale:float C_zero_point?:T -> C:T"
_CODES = f"{BYTES} int16 uint16 int4 uint4"
_T = {"T": BYTES}


@define(
    "QuantizeLinear",
    "x:T1 y_scale:T1 y_zero_point?:T2 -> y:T2",
    {"T1": "float float16", "T2": _CODES},
    {"axis": 1},
    unbound_dtypes=lambda dtypes: {"T2": np.uint8},
)
def quantize_linear(op: Body, *inputs: Value | None, axis: int) -> Value:
    return op.QuantizeLinear(*inputs, axis=axis)


@define(
    "DequantizeLinear",
    "x:T1 x_scale:T2 x_zero_point?:T1 -> y:T2",
    {"T1": f"{_CODES} int32", "T2": "float float16"},
    {"axis": 1},
)
def dequantize_linear(op: Body, *inputs: Value | None, axis: int) -> Value:
    return op.DequantizeLinear(*inputs, axis=axis)


def _quantize(op: Body, y: Value, like: Value, scale: Value, zero_point: Value | None = None) -> Value:
    return op.QuantizeLinear(y, scale, zero_point, output_dtype=onnx_dtype(op.dtype(like)))


@define("QLinearAdd", _BINARY, _T)
def qlinear_add(op: Body, *inputs: Value) -> Value:
    total = op.Add(op.DequantizeLinear(*inputs[:3]), op.DequantizeLinear(*inputs[3:6]))
    return _quantize(op, total, inputs[0], *inputs[6:])


@define("QLinearMul", _BINARY, _T)
def qlinear_mul(op: Body, *inputs: Value) -> Value:
    product = op.Mul(op.DequantizeLinear(*inputs[:3]), op.DequantizeLinear(*inputs[3:6]))
    return _quantize(op, product, inputs[0], *inputs[6:])


@define(
    "QLinearWhere",
    "condition:bool X:T x_scale:float x_zero_point:T Y:T y_scale:float y_zero_point:T z_scale:float z_zero_point:T "
    "-> Z:T",
    _T,
)
def qlinear_where(op: Body, condition: Value, *inputs: Value) -> Value:
    chosen = op.Where(condition, op.DequantizeLinear(*inputs[:3]), op.DequantizeLinear(*inputs[3:6]))
    return _quantize(op, chosen, inputs[0], *inputs[6:])


@define("QLinearSigmoid", _UNARY, _T)
def qlinear_sigmoid(op: Body, *inputs: Value) -> Value:
    return _quantize(op, op.Sigmoid(op.DequantizeLinear(*inputs[:3])), inputs[0], *inputs[3:])


@define("QLinearLeakyRelu", _UNARY, _T, {"alpha": 0.01})
def qlinear_leaky_relu(op: Body, *inputs: Value, alpha: float) -> Value:
    return _quantize(op, op.LeakyRelu(op.DequantizeLinear(*inputs[:3]), alpha=alpha), inputs[0], *inputs[3:])


@define("QLinearSoftmax", _UNARY, _T, {"axis": -1, "opset": Required(INT)})
def qlinear_softmax(op: Body, *inputs: Value, axis: int, opset: int) -> Value:
    x = op.DequantizeLinear(*inputs[:3])
    y = op.Softmax(x, axis=axis) if opset >= 13 else op.reshape(op.Softmax(op.Flatten(x, axis=axis)), op.Shape(x))
    return _quantize(op, y, inputs[0], *inputs[3:])


@define("QLinearReduceMean", _UNARY, _T, {"axes": Required(INTS), "keepdims": Required(INT)})
def qlinear_reduce_mean(op: Body, *inputs: Value, axes: Sequence[int], keepdims: int) -> Value:
    y = op.ReduceMean(op.DequantizeLinear(*inputs[:3]), list(axes), keepdims=keepdims)
    return _quantize(op, y, inputs[0], *inputs[3:])


@define(
    "QLinearAveragePool",
    _UNARY,
    _T,
    {"kernel_shape": Required(INTS), "pads": INTS, "strides": INTS, "auto_pad": "NOTSET"}
    | dict.fromkeys(("ceil_mode", "channels_last", "count_include_pad"), 0),
)
def qlinear_average_pool(op: Body, *inputs: Value, channels_last: int, **window: Any) -> Value:
    return _pool(op, "AveragePool", inputs, channels_last, **window)


@define("QLinearGlobalAveragePool", _UNARY, _T, {"channels_last": 0})
def qlinear_global_average_pool(op: Body, *inputs: Value, channels_last: int) -> Value:
    return _pool(op, "GlobalAveragePool", inputs, channels_last)


def _pool(op: Body, op_type: str, inputs: Sequence[Value], channels_last: int, **window: Any) -> Value:
    x = op.DequantizeLinear(*inputs[:3])
    (y,) = op.outputs_of(op_type, 1, op.channels_first(x) if channels_last else x, **window)
    return _quantize(op, op.channels_last(y) if channels_last else y, inputs[0], *inputs[3:])


@define(
    "NhwcMaxPool",
    "x:T -> y:T",
    _T,
    {
        "kernel_shape": Required(INTS),
        "pads": INTS,
        "strides": INTS,
        "dilations": INTS,
        "auto_pad": "NOTSET",
        "ceil_mode": 0,
    },
)
def nhwc_max_pool(op: Body, x: Value, **window: Any) -> Value:
    return op.channels_last(op.MaxPool(op.channels_first(x), **window))


@define(
    "QLinearConv",
    "x:T1 x_scale:float x_zero_point:T1 w:T2 w_scale:float w_zero_point:T2 y_scale:float y_zero_point:T3 B?:int32 "
    "-> y:T3",
    dict.fromkeys(("T1", "T2", "T3"), BYTES),
    CONVOLUTION | {"channels_last": 0},
)
def qlinear_conv(op: Body, x: Value, *inputs: Value | None, channels_last: int, **convolution: Any) -> Value:
    y = op.QLinearConv(op.channels_first(x) if channels_last else x, *inputs, **convolution)
    return op.channels_last(y) if channels_last else y


@define(
    "QLinearConcat",
    "Y_scale:float Y_zero_point:T inputs*:V -> Y:T",
    {"T": BYTES, "V": f"{BYTES} float"},
    {"axis": Required(INT)},
)
def qlinear_concat(op: Body, scale: Value, zero_point: Value, *inputs: Value, axis: int) -> Value:
    if len(inputs) % 3:
        raise ValueError("each tensor must come with its scale and its zero point")
    parts = [op.DequantizeLinear(*inputs[start : start + 3]) for start in range(0, len(inputs), 3)]
    return op.QuantizeLinear(op.Concat(*parts, axis=axis), scale, zero_point)


@define("MulInteger", "A:T A_zero_point?:T B:T B_zero_point?:T -> C:int32", _T)
def mul_integer(op: Body, a: Value, a_zero: Value | None, b: Value, b_zero: Value | None = None) -> Value:
    def centered(x: Value, zero: Value | None) -> Value:
        return op.Sub(op.cast(x, np.int32), op.cast(zero, np.int32)) if zero else op.cast(x, np.int32)

    return op.Mul(centered(a, a_zero), centered(b, b_zero))


@define(
    "QGemm",
    "A:TA a_scale:float a_zero_point:TA B:TB b_scale:float b_zero_point:TB C?:int32 y_scale?:float y_zero_point?:TZ "
    "-> Y:TY",
    {"TA": BYTES, "TB": BYTES, "TZ": BYTES, "TY": f"{BYTES} float"},
    {"alpha": 1.0, "transA": 0, "transB": 0},
    unbound_dtypes=lambda dtypes: {"TY": np.float32 if dtypes[8] is None else dtypes[8]},
)
def qgemm(
    op: Body,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float,
    transA: int,
    transB: int,
) -> Value:
    if (y_scale is None) != (y_zero is None):
        raise ValueError("y_scale and y_zero_point must be given together")
    left, right = (op.Transpose(x, perm=[1, 0]) if swapped else x for x, swapped in ((a, transA), (b, transB)))
    total = op.add_present(op.MatMulInteger(left, right, a_zero, b_zero), c)
    y = op.Mul(op.cast(total, np.float32), op.Mul(op.Mul(op.constant(alpha, np.float32), a_scale), b_scale))
    return op.QuantizeLinear(y, y_scale, y_zero) if y_scale else y


@define(
    "MatMulIntegerToFloat",
    "A:T1 B:T2 a_scale:T3 b_scale:T3 a_zero_point?:T1 b_zero_point?:T2 bias?:T3 -> Y:T3",
    {"T1": BYTES, "T2": BYTES, "T3": "float float16"},
)
def matmul_integer_to_float(
    op: Body,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    product = op.cast(op.MatMulInteger(a, b, a_zero, b_zero), np.float32)
    return op.narrow(op.add_present(op.Mul(product, op.Mul(op.widen(a_scale), op.widen(b_scale))), bias), a_scale)


@define("DynamicQuantizeMatMul", "A:float B:T b_scale:float b_zero_point?:T bias?:float -> Y:float", _T)
def dynamic_quantize_matmul(
    op: Body, a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    codes, a_scale, a_zero = op.outputs_of("DynamicQuantizeLinear", 3, a)
    product = op.cast(op.MatMulInteger(codes, b, a_zero, b_zero), np.float32)
    return op.add_present(op.Mul(product, op.Mul(a_scale, b_scale)), bias)
