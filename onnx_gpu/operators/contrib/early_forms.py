"""Operators that onnxruntime had before ONNX did. Exporters still write them for opsets that lack the standard ones.

Where the standard operator wants a scalar, these also take a tensor of one element.
"""

import numpy as np

from onnx_gpu.operators.contrib.body import Body, Value
from onnx_gpu.operators.contrib.definition import ANY_TYPE, FLOATS_AND_DOUBLE, define

_SAMPLING_MODES = {"bilinear": "linear", "nearest": "nearest", "bicubic": "cubic"}


def _scalar(op: Body, value: Value) -> Value:
    return op.Reshape(value, [])


@define("Trilu", "X:T k?:int64 -> Y:T", {"T": ANY_TYPE}, {"upper": 1})
def trilu(op: Body, x: Value, k: Value | None = None, *, upper: int) -> Value:
    return op.Trilu(x, k and _scalar(op, k), upper=upper)


@define(
    "GridSample",
    "X:T Grid:T -> Y:T",
    {"T": FLOATS_AND_DOUBLE},
    {"mode": "bilinear", "padding_mode": "zeros", "align_corners": 0},
)
def grid_sample(op: Body, x: Value, grid: Value, *, mode: str, padding_mode: str, align_corners: int) -> Value:
    if mode not in _SAMPLING_MODES:
        raise ValueError(f"mode must be one of {', '.join(_SAMPLING_MODES)}, not {mode!r}")
    return op.GridSample(x, grid, mode=_SAMPLING_MODES[mode], padding_mode=padding_mode, align_corners=align_corners)


@define("GatherND", "data:T indices:I -> output:T", {"T": ANY_TYPE, "I": "int32 int64"})
def gather_nd(op: Body, x: Value, indices: Value) -> Value:
    return op.GatherND(x, op.cast(indices, np.int64))


@define("ExpandDims", "X:T axis:int32 -> Y:T", {"T": ANY_TYPE})
def expand_dims(op: Body, x: Value, axis: Value) -> Value:
    return op.Unsqueeze(x, op.Reshape(op.cast(axis, np.int64), [1]))


@define("Pad", "data:T pads:int64 value?:T -> output:T", {"T": FLOATS_AND_DOUBLE}, {"mode": "constant"})
def pad(op: Body, x: Value, pads: Value, value: Value | None = None, *, mode: str) -> Value:
    """`pads` may also be a matrix of one row."""
    return op.Pad(x, op.Reshape(pads, [-1]), value and _scalar(op, value), mode=mode)


@define("Range", "start:T limit:T delta?:T -> Y:T", {"T": "float double int16 int32 int64"})
def range_(op: Body, start: Value, limit: Value, delta: Value | None = None) -> Value:
    return op.Range(*(_scalar(op, each) for each in (start, limit, delta or op.constant(1, op.dtype(start)))))
