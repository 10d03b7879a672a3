"""The Gelu family, and other elementwise operators with a bias folded in."""

from onnx_gpu.operators.contrib.body import Body, Value
from onnx_gpu.operators.contrib.definition import FLOATS_AND_DOUBLE, define

_TYPES = {"T": FLOATS_AND_DOUBLE}


@define("Gelu", "X:T -> Y:T", _TYPES)
@define("BiasGelu", "A:T B:T -> C:T", _TYPES)
def gelu(op: Body, x: Value, bias: Value | None = None) -> Value:
    return op.narrow(op.Gelu(op.add_present(op.widen(x), bias)), x)


@define("FastGelu", "X:T bias?:T -> Y:T", _TYPES)
def fast_gelu(op: Body, x: Value, bias: Value | None = None) -> Value:
    return op.narrow(op.Gelu(op.add_present(op.widen(x), bias), approximate="tanh"), x)


@define("QuickGelu", "X:T -> Y:T", _TYPES, {"alpha": 1.702})
def quick_gelu(op: Body, x: Value, *, alpha: float) -> Value:
    wide = op.widen(x)
    return op.narrow(op.Mul(wide, op.Sigmoid(op.Mul(wide, op.constant(alpha, op.wide_dtype(x))))), x)


@define("BiasSplitGelu", "X:T bias:T -> Y:T", _TYPES)
def bias_split_gelu(op: Body, x: Value, bias: Value) -> Value:
    values, gates = op.outputs_of("Split", 2, op.add_present(op.widen(x), bias), axis=-1, num_outputs=2)
    return op.narrow(op.Mul(values, op.Gelu(gates)), x)


@define("BiasAdd", "X:T bias:T skip:T -> Y:T", _TYPES)
def bias_add(op: Body, x: Value, bias: Value, skip: Value) -> Value:
    return op.narrow(op.add_present(op.widen(x), bias, skip), x)
