"""Products and convolutions of 8-bit codes, summed exactly in int32 by cuBLASLt or else by `int8_gemm.cuh`."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnx_gpu.operators.quantization import conv_parameter_shape, matmul_parameter_shape
from onnx_gpu.operators.sizes import Shape, ceil_div
from onnx_gpu.operators.windows import convolution_kernel, sliding_window
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.fusion.kernels import Elements, Results
from onnx_gpu.providers.cuda.kernels.conv.implicit_gemm import implicit_gemm_conv
from onnx_gpu.providers.cuda.kernels.gemm.int8 import library_int8_gemm
from onnx_gpu.providers.cuda.ops.cast import to_small_float
from onnx_gpu.providers.cuda.ops.matrices import as_matrices, matmul
from onnx_gpu.providers.cuda.ops.quantization import round_to_code
from onnx_gpu.providers.cuda.registry import operators
from onnx_gpu.providers.cuda.sizes.polynomial import plain
from onnx_gpu.providers.cuda.values.contraction import rounded_product
from onnx_gpu.providers.cuda.values.element_types import FLOAT32, INT32, UINT8, UINT32, is_float
from onnx_gpu.providers.cuda.values.memory import channels_last
from onnx_gpu.providers.cuda.values.reductions import reduce_window
from onnx_gpu.providers.cuda.values.scalars import Scalar, apply, cast, choose, combine_all, within
from onnx_gpu.providers.cuda.values.tensor import Coordinates, Tensor, define, from_array
from onnx_gpu.providers.cuda.values.views import (
    as_single,
    broadcast_to,
    convert,
    elementwise,
    reshape,
    swap_last_axes,
    widened,
)

_TILE_SIDE = 16  # threads
_CODES_IN_A_WORD = 4

# A right operand of at most this many codes, as in a depthwise convolution, would leave a tile nearly empty.
_TINY_MATRIX = 128


@operators.register("MatMulInteger")
def matmul_integer(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None, *, builder: Builder, node: ir.Node
) -> Tensor:
    left, right, batch, k, shape = as_matrices(a, b)
    row_zeros, column_zeros = _aligned(a_zero, a, is_left=True), _aligned(b_zero, b, is_left=False)
    if left.is_empty or right.is_empty:
        return define(shape, INT32, lambda _: 0)
    if b.rank == 2 and not _is_tiny(b) and (fast := library_int8_gemm(left, b, row_zeros, column_zeros, builder, node)):
        return reshape(fast, shape)
    builder.materialize(a)
    right = swap_last_axes(builder.dense(swap_last_axes(right)))  # the kernel reads both operands along k
    m, n = left.shape[-2], right.shape[-1]
    is_shared = all(plain(size) == 1 for size in right.shape[:-2])  # one matrix for every batch makes one tall product
    batches, rows = (1, math.prod(batch) * m) if is_shared else (math.prod(batch), m)
    right_batch = right.shape[:-2] if is_shared else batch
    product = _centered_product(
        reshape(broadcast_to(left, (*batch, m, k)), (batches, rows, k)),
        reshape(broadcast_to(right, (*right_batch, k, n)), (batches, k, n)),
        reshape(broadcast_to(row_zeros, (*batch, m, 1)), (batches, rows)),
        reshape(broadcast_to(column_zeros, (*right_batch, 1, n)), (batches, n)),
        builder,
    )
    return reshape(product, shape)


@operators.register("QLinearMatMul")
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    *,
    builder: Builder,
    node: ir.Node,
) -> Tensor:
    if is_float(a.dtype) or is_float(b.dtype):
        left, right = _centered_floats(a, a_zero, is_left=True), _centered_floats(b, b_zero, is_left=False)
        total = matmul(left, right, builder=builder, node=node)
    else:
        total = matmul_integer(a, b, a_zero, b_zero, builder=builder, node=node)
    left, right, batch, *_ = as_matrices(a, b)
    matrices = reshape(total, (*batch, left.shape[-2], right.shape[-1]))
    scales = widened(_aligned(a_scale, a, is_left=True)), widened(_aligned(b_scale, b, is_left=False))
    return reshape(_requantized(matrices, elementwise(Scalar.__mul__, *scales), y_scale, y_zero), total.shape)


@operators.register("ConvInteger")
def conv_integer(
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    *,
    group: int,
    auto_pad: str,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    builder: Builder,
) -> Tensor:
    kernel = convolution_kernel(x.shape, w.shape, None, group, kernel_shape)
    window = sliding_window(x.shape[2:], kernel, auto_pad=auto_pad, pads=pads, strides=strides, dilations=dilations)
    padding = as_single(x_zero or _zero(x), "x_zero_point")
    channel_zeros = _per_channel(w_zero or _zero(w), "w_zero_point", w.shape[:1], axis=0)
    result = Tensor((x.shape[0], w.shape[0], *window.output), INT32)
    if result.is_empty or x.is_empty or w.is_empty:
        return result.define(lambda _: 0)

    def multiply(patches: Tensor, weights: Tensor, builder: Builder) -> Tensor:
        row_zeros = define(patches.shape[:2], x.dtype, lambda _: padding)
        column_zeros = reshape(broadcast_to(channel_zeros, w.shape[:1]), (group, weights.shape[2]))
        return _centered_product(patches, weights, row_zeros, column_zeros, builder)

    # Channels come last along k, so in this order a word is one load.
    image, filters = (builder.dense(each, channels_last(x.rank)) for each in (x, w))
    implicit_gemm_conv(result, image, filters, window, group, builder, multiply, padding)
    return result


@operators.register("QLinearConv")
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    *,
    group: int,
    auto_pad: str,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    builder: Builder,
) -> Tensor:
    total = conv_integer(
        x,
        w,
        x_zero,
        w_zero,
        group=group,
        auto_pad=auto_pad,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
        dilations=dilations,
        builder=builder,
    )
    if bias is not None:
        total = elementwise(Scalar.__add__, total, _per_channel(bias, "B", total.shape, axis=1))
    step = as_single(x_scale, "x_scale")
    scales = elementwise(lambda value: step * value, _per_channel(w_scale, "w_scale", total.shape, axis=1))
    return _requantized(total, scales, y_scale, y_zero)


def _zero(codes: Tensor) -> Tensor:
    return from_array(np.zeros((), codes.dtype))


def _aligned(parameter: Tensor | None, operand: Tensor, is_left: bool) -> Tensor:
    if parameter is None:
        return _zero(operand)
    return reshape(parameter, matmul_parameter_shape(parameter.shape, operand.shape, is_left))


def _per_channel(parameter: Tensor, name: str, shape: Shape, axis: int) -> Tensor:
    return reshape(parameter, conv_parameter_shape(parameter.shape, name, shape, axis))


def _centered_floats(codes: Tensor, zero_point: Tensor, is_left: bool) -> Tensor:
    return elementwise(Scalar.__sub__, convert(codes, FLOAT32), convert(_aligned(zero_point, codes, is_left), FLOAT32))


def _requantized(total: Tensor, scales: Tensor, y_scale: Tensor, y_zero: Tensor) -> Tensor:
    step, shift = as_single(y_scale, "y_scale"), cast(as_single(y_zero, "y_zero_point"), FLOAT32)

    def element(value: Scalar, factor: Scalar) -> Scalar:
        steps = rounded_product(cast(value, FLOAT32), factor)
        if is_float(y_zero.dtype):
            return to_small_float(steps + shift, y_zero.dtype, saturate=1)
        return round_to_code(steps, shift, y_zero.dtype)

    return elementwise(element, total, elementwise(lambda scale: scale / step, scales), dtype=y_zero.dtype)


def _is_tiny(matrices: Tensor) -> bool:
    codes = math.prod(matrices.shape[-2:])
    return isinstance(codes, int) and codes <= _TINY_MATRIX


def _centered_product(a: Tensor, b: Tensor, row_zeros: Tensor, column_zeros: Tensor, builder: Builder) -> Tensor:
    """[batches, m, k] times [batches, k, n], less zero points of [batches, m] and [batches, n]."""
    (batches, m, k), n = a.shape, b.shape[2]
    if _is_tiny(b):
        return _product_in_each_thread(a, b, row_zeros, column_zeros)
    result = builder.empty((batches, m, n), INT32)
    rows, columns = (1 if size <= _TILE_SIDE else 4 for size in (m, n))
    operands = _in_words(a), _in_words(swap_last_axes(b)), row_zeros, column_zeros
    builder.launch(
        "int8_gemm.cuh",
        f"int8_gemm<{_TILE_SIDE}, {rows}, {columns}>",
        [Results(result), *map(Elements, operands), batches, m, n, k],
        blocks=batches * ceil_div(m, _TILE_SIDE * rows) * ceil_div(n, _TILE_SIDE * columns),
        threads=_TILE_SIDE**2,
    )
    return result


def _product_in_each_thread(a: Tensor, b: Tensor, row_zeros: Tensor, column_zeros: Tensor) -> Tensor:
    def element(index: Coordinates) -> Scalar:
        batch, row, column = index

        def term(at: Coordinates) -> Scalar:
            left = cast(a[batch, row, at[0]], INT32) - cast(row_zeros[batch, row], INT32)
            return left * (cast(b[batch, at[0], column], INT32) - cast(column_zeros[batch, column], INT32))

        return reduce_window([a.shape[2]], "add", term)

    return define((*a.shape[:2], b.shape[2]), INT32, element)


def _in_words(codes: Tensor) -> Tensor:
    """Each four codes along the last axis as one word, which is signed if they are."""
    *outer, length = codes.shape
    dtype = UINT32 if codes.dtype == UINT8 else INT32

    def byte(index: Coordinates, place: int) -> Scalar:
        position = index[-1] * _CODES_IN_A_WORD + place
        code = choose(within(position, length), codes[(*index[:-1], position)], 0)
        return apply("shift_left", cast(cast(code, UINT8), dtype), 8 * place)

    def word(index: Coordinates) -> Scalar:
        return combine_all("or", [byte(index, place) for place in range(_CODES_IN_A_WORD)])

    return define((*outer, ceil_div(length, _CODES_IN_A_WORD)), dtype, word)
