"""Bounds the size of a node's result from its constant inputs, so that folding never makes a huge one to find out."""

import itertools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_gpu.ir.structure import constant_of
from onnx_gpu.operators.old_opsets import newest_form


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_BROADCASTING = _names(
    "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min "
    "Mod Mul Or Pow PRelu Sub Sum Where Xor"
)
_WITHIN_THEIR_INPUTS = _names(
    "BatchNormalization CastLike Clip Compress Concat CumSum DequantizeLinear GatherElements LayerNormalization "
    "QuantizeLinear ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Reshape RMSNormalization "
    "ScatterElements ScatterND Slice Split Squeeze TopK Trilu Unsqueeze"
)
# A few numbers can make these as large or as slow as they like, and exporters hardly ever leave one on constants.
_UNBOUNDED = _names(
    "AffineGrid AveragePool CenterCropPad Col2Im Conv ConvInteger ConvTranspose DeformConv DFT GRU ImageDecoder LpPool "
    "LRN LSTM MaxPool MaxRoiPool MaxUnpool MelWeightMatrix NonMaxSuppression QLinearConv RegexFullMatch RNN RoiAlign "
    "STFT StringConcat StringSplit TfIdfVectorizer Upsample"
)


def most_elements(node: ir.Node) -> float:
    """Infinite where there is no bound. In floats, which cannot overflow."""
    if node.domain == "ai.onnx.ml" or node.op_type in _UNBOUNDED:
        return math.inf
    given = list(map(constant_of, newest_form(node).inputs))
    inputs = [array for array in given if array is not None]
    operator = node.op_type if node.domain == "" else None
    if operator in _BROADCASTING:
        return _broadcast(array.shape for array in inputs)
    if operator in _WITHIN_THEIR_INPUTS:
        return sum(array.size or _product(array.shape) for array in inputs)
    match operator, inputs:
        case "ConstantOfShape", [shape]:
            return _product(shape.flat)
        case "Expand", [data, shape]:
            return _broadcast([data.shape, shape.ravel().tolist()])
        case "Tile", [data, repeats]:
            return _product([*data.shape, *repeats.flat])
        case "Range", [start, limit, delta] if start.size == limit.size == delta.size == 1 and delta.item() != 0:
            return (float(limit.item()) - float(start.item())) / float(delta.item())
        case "Pad", [data, pads, *_]:
            return _padded(data.shape, pads.ravel().tolist())
        case "Resize", [data, *_]:
            return _resized(data, given, keeps_ratio="keep_aspect_ratio_policy" in node.attributes)
        case "OneHot", [indices, depth, _]:
            return _product([*indices.shape, *depth.flat])
        case "BlackmanWindow" | "HammingWindow" | "HannWindow", [size]:
            return _product(size.flat)
        case "Gather", [data, indices] if -data.ndim <= (axis := node.attributes.get_int("axis", 0)) < data.ndim:
            return _product([*np.delete(data.shape, axis), *indices.shape])
        case "MatMul", [left, right] if left.ndim > 1 and right.ndim > 1:
            return _broadcast([(*left.shape[:-1], 1), (*right.shape[:-2], 1, right.shape[-1])])
    return _product(size for array in inputs for size in array.shape)  # each element with each other


def _product(sizes: Iterable[Any]) -> float:
    """An empty axis counts as one, since a reduction or a product can drop it."""
    return math.prod(max(float(size), 1.0) for size in sizes)


def _broadcast(shapes: Iterable[Iterable[int]]) -> float:
    return _product(map(max, itertools.zip_longest(*(list(shape)[::-1] for shape in shapes), fillvalue=1)))


def _padded(shape: tuple[int, ...], pads: list[int]) -> float:
    """Whichever axes they are for: the most is made by adding the largest pads to the shortest axes."""
    half = len(pads) // 2
    added = sorted(
        (max(one, 0) + max(other, 0) for one, other in zip(pads[:half], pads[half:], strict=False)), reverse=True
    )
    return _product(map(sum, itertools.zip_longest(sorted(shape), added, fillvalue=0)))


def _resized(data: NDArray[Any], given: list[NDArray[Any] | None], keeps_ratio: bool) -> float:
    last = next((array for array in reversed(given[1:]) if array is not None and array.size), None)
    if last is None or keeps_ratio:
        return math.inf
    is_whole_shape = last.dtype.kind == "i" and last.size == data.ndim
    return _product(last.flat) * (1 if is_whole_shape else _product(data.shape))
