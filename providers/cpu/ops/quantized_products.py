"""Products and convolutions of 8-bit codes. They are exact, but run in floating point, which has a BLAS."""

import math

import numpy as np
import onnx_ir as ir

from onnx_gpu.operators.inputs import only_element
from onnx_gpu.operators.quantization import conv_parameter_shape, matmul_parameter_shape
from onnx_gpu.operators.shapes import same_size
from onnx_gpu.operators.windows import WindowAttributes, convolution_window
from onnx_gpu.providers.cpu.arrays import Array, blocks, is_integer
from onnx_gpu.providers.cpu.conversion import convert
from onnx_gpu.providers.cpu.ops.convolution import convolver
from onnx_gpu.providers.cpu.ops.quantization import round_to_codes
from onnx_gpu.providers.cpu.registry import fresh, operators, widens
from onnx_gpu.providers.cpu.specialization import prepared

_EXACT_SUM = 1 << 24  # up to which float32 holds every integer
_LARGEST_CODE = 255  # less its zero point
_EXACT_TERMS = _EXACT_SUM // _LARGEST_CODE**2


@operators.register("MatMulInteger")
@fresh
def matmul_integer(
    a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None, *, node: ir.Node
) -> Array:
    right, terms = prepared(node, lambda: _right_operand(b, b_zero), from_inputs=(1, 3))
    return _exact_matmul(_centered(a, a_zero, is_left=True), right, terms)


@operators.register("QLinearMatMul")
@widens
def qlinear_matmul(
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    y_scale: Array,
    y_zero: Array,
    *,
    node: ir.Node,
) -> Array:
    left = _centered(a, a_zero, is_left=True)
    right, terms = prepared(node, lambda: _right_operand(b, b_zero), from_inputs=(3, 5))
    total = _exact_matmul(left, right, terms) if is_integer(a.dtype) and is_integer(b.dtype) else left @ right
    row_scales, column_scales = _aligned(a_scale, a, is_left=True), _aligned(b_scale, b, is_left=False)
    if b.ndim == 1 and row_scales.ndim:  # a vector leaves no axis in the product
        row_scales = row_scales[..., 0]
    if a.ndim == 1 and column_scales.ndim > 1:
        column_scales = column_scales[..., 0, :]
    return _requantize(total, row_scales * column_scales, y_scale, y_zero)


def _aligned(parameter: Array, operand: Array, is_left: bool) -> Array:
    return parameter.reshape(matmul_parameter_shape(parameter.shape, operand.shape, is_left))


def _centered(codes: Array, zero_point: Array | None, is_left: bool) -> Array:
    values = codes.astype(np.float32)
    if zero_point is not None:
        values -= _aligned(zero_point, codes, is_left).astype(np.float32)
    return values


def _right_operand(codes: Array, zero_point: Array | None) -> tuple[Array, int]:
    """Its values, and how many terms of a product with them may be summed at once. Real weights are mostly small."""
    values = _centered(codes, zero_point, is_left=False)
    if values.ndim == 2 and len(values) > _EXACT_TERMS:
        largest_sum = np.abs(values).sum(0).max(initial=0).item() * _LARGEST_CODE
        return values, len(values) if largest_sum <= _EXACT_SUM else _EXACT_TERMS
    return values, _EXACT_TERMS


def _exact_matmul(left: Array, right: Array, most_terms: int) -> Array:
    if left.ndim == 0 or right.ndim == 0:
        raise ValueError("the inputs must have rank 1 or more")
    inner = same_size(left.shape[-1], right.shape[-2:][0], "the inner sizes")
    if left.ndim > 2 and right.ndim == 2:  # one large product is quicker than many
        rows = left.reshape(math.prod(left.shape[:-1]), inner)
        return _exact_matmul(rows, right, most_terms).reshape(*left.shape[:-1], right.shape[1])
    partial_sums = (
        np.asarray(left[..., terms] @ (right[..., terms, :] if right.ndim > 1 else right[terms]), np.int32)
        for terms in blocks(max(inner, 1), most_terms)
    )
    total = next(partial_sums)
    for partial_sum in partial_sums:
        total += partial_sum
    return total


def _requantize(total: Array, scale: Array, y_scale: Array, y_zero: Array) -> Array:
    values = total.astype(np.float32) * (scale / np.float32(only_element(y_scale, "y_scale")))
    shift = only_element(y_zero.astype(np.float32), "y_zero_point")
    if is_integer(y_zero.dtype):
        return round_to_codes(values, shift, y_zero.dtype)
    return convert(np.asarray(values + shift), y_zero.dtype, saturate=True)


@operators.register("ConvInteger")
def conv_integer(
    x: Array, w: Array, x_zero: Array | None = None, w_zero: Array | None = None, *, attributes: WindowAttributes
) -> Array:
    window = convolution_window(x.shape, w.shape, None, attributes)
    exact = np.float32 if math.prod(w.shape[1:]) <= _EXACT_TERMS else np.float64
    image = x.astype(exact) - (0 if x_zero is None else only_element(x_zero, "x_zero_point"))
    weights = w.astype(exact) - (0 if w_zero is None else _per_channel(w_zero, "w_zero_point", w, axis=0))
    return convolver(image, weights, window, attributes.group)(image, weights).astype(np.int32)


@operators.register("QLinearConv")
def qlinear_conv(
    x: Array,
    x_scale: Array,
    x_zero: Array,
    w: Array,
    w_scale: Array,
    w_zero: Array,
    y_scale: Array,
    y_zero: Array,
    bias: Array | None = None,
    *,
    attributes: WindowAttributes,
) -> Array:
    total = conv_integer(x, w, x_zero, w_zero, attributes=attributes)
    if bias is not None:
        total += _per_channel(bias, "B", total, axis=1)
    scale = np.float32(only_element(x_scale, "x_scale")) * _per_channel(w_scale, "w_scale", total, axis=1)
    return _requantize(total, scale, y_scale, y_zero)


def _per_channel(parameter: Array, name: str, tensor: Array, axis: int) -> Array:
    return parameter.reshape(conv_parameter_shape(parameter.shape, name, tensor.shape, axis))
