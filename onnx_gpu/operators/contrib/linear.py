"""Products and convolutions with their neighbours folded in."""

from collections.abc import Sequence
from typing import Any

from onnx_gpu.operators.contrib.body import Body, Value
from onnx_gpu.operators.contrib.definition import FLOAT_LIST, FLOATS_AND_DOUBLE, INTS, STRING, define

# The names of the values in FusedConv's `activation_params`.
_ACTIVATION_PARAMETERS = {
    "Relu": (),
    "Sigmoid": (),
    "Tanh": (),
    "HardSwish": (),
    "LeakyRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "Clip": ("min", "max"),
}


@define(
    "FusedMatMul",
    "A:T B:T -> Y:T",
    {"T": FLOATS_AND_DOUBLE},
    {"alpha": 1.0, "transA": 0, "transB": 0, "transBatchA": 0, "transBatchB": 0},
)
def fused_matmul(
    op: Body, a: Value, b: Value, *, alpha: float, transA: int, transB: int, transBatchA: int, transBatchB: int
) -> Value:
    if alpha == 1:
        return op.MatMul(_transposed(op, a, transBatchA, transA), _transposed(op, b, transBatchB, transB))
    # alpha is often there to bring the product back into float16's range, so that must not be rounded first.
    left, right = _transposed(op, op.widen(a), transBatchA, transA), _transposed(op, op.widen(b), transBatchB, transB)
    return op.narrow(op.Mul(op.MatMul(left, right), op.constant(alpha, op.wide_dtype(a))), a)


def _transposed(op: Body, x: Value, batch: int, matrix: int) -> Value:
    """Through Einsum, since Transpose needs to know the rank."""
    if batch:
        return op.Einsum(x, equation="i...j->...ji" if matrix else "i...j->...ij")
    if not matrix:
        return x
    # The two Reshapes change only a vector, which is its own transpose.
    batch_sizes, rows, columns = op.Shape(x, end=-2), op.size(x, -2), op.size(x, -1)
    matrices = op.reshape(x, batch_sizes, op.slice(op.sizes(1, rows, columns), 0, -2))
    return op.reshape(op.Einsum(matrices, equation="...ij->...ji"), batch_sizes, columns, rows)


@define(
    "FusedConv",
    "X:T W:T B?:T Z?:T -> Y:T",
    {"T": FLOATS_AND_DOUBLE},
    {"activation": STRING, "activation_params": FLOAT_LIST, "auto_pad": "NOTSET", "group": 1}
    | dict.fromkeys(("dilations", "kernel_shape", "pads", "strides"), INTS),
)
def fused_conv(
    op: Body,
    x: Value,
    w: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **convolution: Any,
) -> Value:
    y = op.Conv(x, w, bias, **{name: value for name, value in convolution.items() if value != ()})
    y = op.Add(y, residual) if residual else y
    if not activation:
        return y
    if activation not in _ACTIVATION_PARAMETERS:
        raise ValueError(f"activation must be one of {', '.join(_ACTIVATION_PARAMETERS)}, not {activation!r}")
    names = _ACTIVATION_PARAMETERS[activation]
    if names and len(activation_params) != len(names):
        raise ValueError(f"{activation} takes {len(names)} activation_params, not {len(activation_params)}")
    if activation == "Clip":
        return op.Clip(y, *(op.cast(op.constant(bound, float), op.dtype(x)) for bound in activation_params))
    return op.outputs_of(activation, 1, y, **dict(zip(names, activation_params, strict=False)))[0]
