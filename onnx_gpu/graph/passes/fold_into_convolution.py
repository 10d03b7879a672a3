"""Folds a per-channel scale or shift that follows a convolution into its weights and bias."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_gpu.graph.passes.constant_budget import ConstantBudget
from onnx_gpu.ir.editing import GraphEdit
from onnx_gpu.ir.quantized_weights import is_quantized_weight
from onnx_gpu.ir.structure import constant_of, is_operator, new_constant, reader_count
from onnx_gpu.ir.types import type_of
from onnx_gpu.operators.attributes import decode_attributes
from onnx_gpu.operators.old_opsets import newest_form

_Vector = NDArray[np.float64]

_LEAST_PRECISE_FLOAT16 = 2.0**-14  # the smallest that has all its bits
_FIRST_OPSET_WITH_AN_AXIS = 13  # of DequantizeLinear


def fold_into_convolution(graph: ir.Graph, budget: ConstantBudget) -> bool:
    with GraphEdit(graph) as edit:
        for node in graph:
            while (
                is_operator(node, "Conv", "ConvTranspose")
                and not budget.is_spent()
                and _fold_reader(node, edit, budget)
            ):
                pass
    return edit.has_removed


def _fold_reader(convolution: ir.Node, edit: GraphEdit, budget: ConstantBudget) -> bool:
    (result,) = convolution.outputs
    if reader_count(result) != 1 or result.is_graph_output():
        return False
    reader = next(iter(result.uses())).node
    weights_value, bias_value = (*convolution.inputs, None)[1:3]
    dequantizer = weights_value.producer() if weights_value and is_quantized_weight(weights_value) else None
    weights, bias = _channel_scales(dequantizer) if dequantizer else constant_of(weights_value), constant_of(bias_value)
    if reader.graph is not convolution.graph or weights is None or (bias is None and bias_value is not None):
        return False
    groups = convolution.attributes.get_int("group", 1)
    if weights.ndim < 3 or groups < 1 or len(weights) % groups or weights.size == 0:
        return False
    transposed = convolution.op_type == "ConvTranspose"
    channels = weights.shape[1] * groups if transposed else len(weights)
    affine = _per_channel_affine(reader, result, channels, weights.ndim)
    if affine is None or (bias is not None and bias.shape != (channels,)):
        return False
    scale, shift = affine
    with np.errstate(all="ignore"):
        new_weights = _scale_weights(weights, scale, groups, transposed)
        new_bias = (shift if bias is None else bias.astype(np.float64) * scale + shift).astype(weights.dtype)
        if not (_fits(new_weights, scale, weights) and np.isfinite(new_bias).all()):
            return False
    if new_weights is not weights:
        budget.spend(weights.size, replaced=[weights_value])
        if dequantizer:
            _set_channel_scales(dequantizer, new_weights.reshape(-1))
    convolution.resize_inputs(3)
    if not dequantizer:
        convolution.replace_input_with(1, new_constant(f"{convolution.name}/weights", new_weights))
    convolution.replace_input_with(2, new_constant(f"{convolution.name}/bias", new_bias))
    edit.replace(reader.outputs[0], result)
    edit.remove(reader)
    return True


def _channel_scales(dequantizer: ir.Node) -> NDArray[Any] | None:
    """One for each output channel, with the codes' rank. Where weights stay codes, these take the factor."""
    if not is_operator(dequantizer, "DequantizeLinear") or (dequantizer.version or 0) < _FIRST_OPSET_WITH_AN_AXIS:
        return None
    codes, scale, zero_point = map(constant_of, (*dequantizer.inputs, None)[:3])
    how = decode_attributes(dequantizer)
    if codes is None or scale is None or codes.ndim == 0 or scale.ndim > 1 or how.get("block_size"):
        return None
    is_by_channel = scale.size == 1 or (how["axis"] in (0, -codes.ndim) and scale.size == len(codes))
    is_float32 = scale.dtype == type_of(dequantizer.outputs[0]).leaf_dtype == np.float32
    if not (is_float32 and is_by_channel and (zero_point is None or zero_point.size == scale.size)):
        return None
    return np.broadcast_to(scale, len(codes)).reshape(len(codes), *[1] * (codes.ndim - 1))


def _set_channel_scales(dequantizer: ir.Node, scales: NDArray[Any]) -> None:
    dequantizer.attributes["axis"] = ir.AttrInt64("axis", 0)
    dequantizer.replace_input_with(1, new_constant(f"{dequantizer.name}/scales", scales))
    if (given := constant_of((*dequantizer.inputs, None)[2])) is not None:
        zero_points = np.broadcast_to(given.reshape(-1), scales.shape).copy()
        dequantizer.replace_input_with(2, new_constant(f"{dequantizer.name}/zero_points", zero_points))


def _per_channel_affine(reader: ir.Node, source: ir.Value, channels: int, rank: int) -> tuple[_Vector, _Vector] | None:
    """The scale and shift, if `reader` computes `source * scale + shift` with one of each for every channel."""
    if is_operator(reader, "BatchNormalization"):
        return _batch_normalization_affine(reader, channels)
    if not is_operator(reader, "Add", "Mul") or reader.attributes:
        return None
    operand = constant_of(reader.inputs[1] if reader.inputs[0] is source else reader.inputs[0])
    if operand is None or operand.ndim > rank:
        return None
    shape = (1,) * (rank - operand.ndim) + operand.shape
    if operand.size != 1 and not operand.size == shape[1] == channels:
        return None
    values = np.broadcast_to(operand.astype(np.float64).reshape(-1), channels)
    return (np.ones(channels), values) if reader.op_type == "Add" else (values, np.zeros(channels))


def _batch_normalization_affine(node: ir.Node, channels: int) -> tuple[_Vector, _Vector] | None:
    attributes = newest_form(node).attributes
    given = map(constant_of, node.inputs[1:])
    vectors = [each.astype(np.float64) for each in given if each is not None and each.shape == (channels,)]
    if attributes["training_mode"] or len(vectors) != 4 or any(map(reader_count, node.outputs[1:])):
        return None
    gain, shift, mean, variance = vectors
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + attributes["epsilon"])
        return scale, shift - mean * scale


def _fits(scaled: NDArray[Any], scale: _Vector, weights: NDArray[Any]) -> bool:
    """Scaled weights may overflow or underflow float16, where the convolution's own result does not."""
    if scaled.dtype == np.float16:
        largest = float(np.abs(weights).max()) * np.abs(scale)
        if np.any((scale != 0) & (np.abs(scale) < 1) & (largest < _LEAST_PRECISE_FLOAT16)):
            return False
    return bool(np.isfinite(scaled).all())


def _scale_weights(weights: NDArray[Any], scale: _Vector, groups: int, transposed: bool) -> NDArray[Any]:
    if np.all(scale == 1):
        return weights
    if transposed:  # [groups, inputs of a group, outputs of a group, taps]
        grouped = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
        scaled = grouped.astype(np.float64) * scale.reshape(groups, 1, -1, 1)
    else:
        scaled = weights.reshape(len(weights), -1).astype(np.float64) * scale[:, None]
    return scaled.reshape(weights.shape).astype(weights.dtype)
