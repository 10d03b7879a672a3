"""Operators of the default domain that onnxruntime runs in opsets where ONNX has no such operator.

They are ONNX's experiments, which it withdrew in opset 10, and early forms of operators that it added later. Each is
stated as a contrib operator is, with a body of today's operators.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnx_gpu.ir.types import numpy_dtype
from onnx_gpu.operators.contrib.body import Body, Value
from onnx_gpu.operators.contrib.definition import (
    ANY_TYPE,
    FLOAT,
    FLOAT_LIST,
    FLOATS_AND_DOUBLE,
    INTS,
    Definition,
    Required,
)

# By name: the definition, and the first opset that it no longer serves.
LEGACY_OPERATORS: dict[str, tuple[Definition, int]] = {}

_ALPHA_AND_BETA = {"alpha": Required(FLOAT), "beta": Required(FLOAT)}


def _legacy(
    op_type: str,
    attributes: Mapping[str, Any],
    signature: str = "X:T -> Y:T",
    types: Mapping[str, str] = {"T": FLOATS_AND_DOUBLE},
    *,
    until: int = 10,
    unbound_dtypes: Any = None,
) -> Definition:
    definition = Definition("", op_type, signature, types, attributes, unbound_dtypes)
    LEGACY_OPERATORS[op_type] = definition, until
    return definition


def _times(op: Body, value: Value, factor: float, like: Value) -> Value:
    return op.Mul(value, op.constant(factor, op.wide_dtype(like)))


@_legacy("Scale", {"scale": 1.0})
def scale(op: Body, x: Value, *, scale: float) -> Value:
    return op.narrow(_times(op, op.widen(x), scale, x), x)


@_legacy("Affine", {"alpha": 1.0, "beta": 0.0})
def affine(op: Body, x: Value, *, alpha: float, beta: float) -> Value:
    return op.narrow(op.Add(_times(op, op.widen(x), alpha, x), op.constant(beta, op.wide_dtype(x))), x)


@_legacy("ImageScaler", {"scale": 1.0, "bias": FLOAT_LIST})
def image_scaler(op: Body, x: Value, *, scale: float, bias: Sequence[float] = ()) -> Value:
    y = _times(op, op.widen(x), scale, x)
    return op.narrow(op.Add(y, op.constant(np.reshape(bias, (-1, 1, 1)), op.wide_dtype(x))) if bias else y, x)


@_legacy("ScaledTanh", _ALPHA_AND_BETA)
def scaled_tanh(op: Body, x: Value, *, alpha: float, beta: float) -> Value:
    return op.narrow(_times(op, op.Tanh(_times(op, op.widen(x), beta, x)), alpha, x), x)


@_legacy("ParametricSoftplus", _ALPHA_AND_BETA)
def parametric_softplus(op: Body, x: Value, *, alpha: float, beta: float) -> Value:
    return op.narrow(_times(op, op.Softplus(_times(op, op.widen(x), beta, x)), alpha, x), x)


@_legacy("ThresholdedRelu", {"alpha": 1.0})
def thresholded_relu(op: Body, x: Value, *, alpha: float) -> Value:
    return op.ThresholdedRelu(x, alpha=alpha)


@_legacy("Crop", {"border": Required(INTS), "scale": INTS})
def crop(op: Body, x: Value, *, border: Sequence[int], scale: Sequence[int] = ()) -> Value:
    """`scale` is the height and width of the result. With it, the right and bottom borders are unused."""
    if len(border) != 4 or len(scale) not in (0, 2) or min(*border, *scale) < 0:
        raise ValueError("border must have four sizes, and scale two or none")
    left, top, right, bottom = border
    if not scale:
        return op.Pad(x, [0, 0, -top, -left, 0, 0, -bottom, -right])
    window = op.Slice(x, [top, left], [top + scale[0], left + scale[1]], [2, 3])
    return op.reshape(window, op.Shape(x, end=2), *scale)  # fails where Slice has cut the window short


@_legacy("DynamicSlice", {}, "data:T starts:I ends:I axes?:I -> output:T", {"T": ANY_TYPE, "I": "int32 int64"})
def dynamic_slice(op: Body, x: Value, starts: Value, ends: Value, axes: Value | None = None) -> Value:
    return op.Slice(x, starts, ends, axes)


@_legacy("MeanVarianceNormalization", {"across_channels": 0, "normalize_variance": 1}, until=9)
def mean_variance_normalization(op: Body, x: Value, *, across_channels: int, normalize_variance: int) -> Value:
    axes = [0, 1, 2, 3] if across_channels else [0, 2, 3]
    if normalize_variance:
        return op.MeanVarianceNormalization(x, axes=axes)
    wide = op.widen(x)
    axes_present = op.slice(op.constant(axes), 0, 0, op.Sub(op.Shape(op.Shape(x)), 0 if across_channels else 1))
    return op.narrow(op.Sub(wide, op.ReduceMean(wide, axes_present)), x)


@_legacy(
    "LayerNormalization",
    {"axis": -1, "epsilon": 1e-5, "stash_type": 1},
    "X:T Scale:V B?:V -> Y:V Mean?:U InvStdDev?:U",
    {"T": FLOATS_AND_DOUBLE, "V": FLOATS_AND_DOUBLE, "U": "float double"},
    until=17,
    unbound_dtypes=lambda dtypes: {"U": np.float32},
)
def layer_normalization(
    op: Body, x: Value, scale: Value, bias: Value | None = None, *, axis: int, epsilon: float, stash_type: int
) -> tuple[Value, ...]:
    """Unlike in opset 17, the result has the scale's type, which may differ from the input's."""
    inputs = [x, scale, bias]
    is_mixed = op.dtype(x) != op.dtype(scale)
    if is_mixed:
        common = np.promote_types(op.wide_dtype(x), op.wide_dtype(scale))
        inputs = [each and op.cast(each, common) for each in inputs]
    y, *statistics = op.outputs_of("LayerNormalization", 3, *inputs, axis=axis, epsilon=epsilon)
    return op.cast(y, op.dtype(scale)) if is_mixed else y, *(
        op.cast(each, numpy_dtype(stash_type)) for each in statistics
    )
