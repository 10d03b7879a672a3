"""Products and convolutions with their neighbours folded in."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx_gpu.operators.contrib.activations import fast_gelu
from onnx_gpu.operators.contrib.body import Body, Value
from onnx_gpu.operators.contrib.definition import FLOAT, FLOAT_LIST, FLOATS_AND_DOUBLE, INTS, STRING, define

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
_SCALED_ACTIVATIONS = {"ScaledTanh": "Tanh", "ParametricSoftplus": "Softplus"}  # alpha * function(beta * x)
# The attributes of FusedGemm's activations, which it has with `activation_` before them.
_ACTIVATION_ATTRIBUTES = {
    **dict.fromkeys(("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    **dict.fromkeys(("HardSigmoid", *_SCALED_ACTIVATIONS), ("alpha", "beta")),
    "Selu": ("alpha", "gamma"),
}
CONVOLUTION = {"auto_pad": "NOTSET", "group": 1} | dict.fromkeys(("dilations", "kernel_shape", "pads", "strides"), INTS)
_FUSED_CONVOLUTION = CONVOLUTION | {"activation": STRING, "activation_params": FLOAT_LIST}


@define(
    "FusedGemm",
    "A:T B:T C?:T -> Y:T",
    {"T": f"{FLOATS_AND_DOUBLE} int32 int64 uint32 uint64"},
    {"alpha": 1.0, "beta": 1.0, "transA": 0, "transB": 0, "activation": STRING}
    | dict.fromkeys(("activation_alpha", "activation_beta", "activation_gamma"), FLOAT),
)
def fused_gemm(op: Body, *inputs: Value | None, activation: str = "", **attributes: Any) -> Value:
    y = op.Gemm(*inputs, **{name: attributes[name] for name in ("alpha", "beta", "transA", "transB")})
    if not activation:
        return y
    if activation not in _ACTIVATION_ATTRIBUTES:
        raise ValueError(f"activation must be one of {', '.join(_ACTIVATION_ATTRIBUTES)}, not {activation!r}")
    parameters = {name: attributes.get(f"activation_{name}") for name in _ACTIVATION_ATTRIBUTES[activation]}
    if function := _SCALED_ACTIVATIONS.get(activation):
        if None in parameters.values():
            raise ValueError(f"{activation} needs activation_alpha and activation_beta")
        alpha, beta = (op.CastLike(op.constant(each, np.float32), y) for each in parameters.values())
        return op.Mul(op.outputs_of(function, 1, op.Mul(y, beta))[0], alpha)
    return op.outputs_of(activation, 1, y, **parameters)[0]


@define("GemmFastGelu", "X:T W:T bias?:T -> Y:T", {"T": FLOATS_AND_DOUBLE})
def gemm_fast_gelu(op: Body, x: Value, w: Value, bias: Value | None = None) -> Value:
    product = op.MatMul(x, w)
    return fast_gelu(op, product, bias)


@define("TransposeMatMul", "A:T B:T -> Y:T", {"T": FLOATS_AND_DOUBLE}, {"alpha": 1.0, "transA": 0, "transB": 0})
@define(
    "FusedMatMul",
    "A:T B:T -> Y:T",
    {"T": FLOATS_AND_DOUBLE},
    {"alpha": 1.0, "transA": 0, "transB": 0, "transBatchA": 0, "transBatchB": 0},
)
def fused_matmul(
    op: Body, a: Value, b: Value, *, alpha: float, transA: int, transB: int, transBatchA: int = 0, transBatchB: int = 0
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


@define("FusedConv", "X:T W:T B?:T Z?:T -> Y:T", {"T": FLOATS_AND_DOUBLE}, _FUSED_CONVOLUTION)
def fused_conv(op: Body, x: Value, *inputs: Any, **attributes: Any) -> Value:
    return _convolve(op, op.dtype(x), x, *inputs, **attributes)


@define("NhwcFusedConv", "X:T W:T B?:T Z?:T -> Y:T", {"T": FLOATS_AND_DOUBLE}, _FUSED_CONVOLUTION)
def nhwc_fused_conv(
    op: Body, x: Value, w: Value, bias: Value | None = None, residual: Value | None = None, **attributes: Any
) -> Value:
    """Unlike NhwcConv's, its weights are as Conv has them."""
    residual = residual and op.channels_first(residual)
    return op.channels_last(_convolve(op, op.dtype(x), op.channels_first(x), w, bias, residual, **attributes))


@define("NhwcConv", "X:T W:T B?:T -> Y:T", {"T": FLOATS_AND_DOUBLE}, CONVOLUTION)
def nhwc_conv(op: Body, x: Value, w: Value, bias: Value | None = None, **convolution: Any) -> Value:
    images, filters = (op.Transpose(each, perm=[0, 3, 1, 2]) for each in (x, w))
    return op.Transpose(_convolve(op, op.dtype(x), images, filters, bias, **convolution), perm=[0, 2, 3, 1])


def _convolve(
    op: Body,
    dtype: np.dtype[Any],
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
        return op.Clip(y, *(op.cast(op.constant(bound, float), dtype) for bound in activation_params))
    return op.outputs_of(activation, 1, y, **dict(zip(names, activation_params, strict=False)))[0]
