"""onnxruntime's operators on weights that are quantised in blocks. The weights stay packed in device memory."""

import math
from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnx_gpu.operators.contrib import MICROSOFT
from onnx_gpu.operators.inputs import shapes_of
from onnx_gpu.operators.quantization import block_gather, check_not_prepacked, nbits_block_count
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.fusion.kernels import Elements, Pointer
from onnx_gpu.providers.cuda.kernels.gemm.gemv import ROWS_AT_ONCE, GemvTiling, few_rows_gemm
from onnx_gpu.providers.cuda.ops.indexing import position_on_axis
from onnx_gpu.providers.cuda.ops.matrices import matmul
from onnx_gpu.providers.cuda.registry import operators
from onnx_gpu.providers.cuda.sizes.division import divide, floor_divide
from onnx_gpu.providers.cuda.sizes.polynomial import Index
from onnx_gpu.providers.cuda.target import VECTOR_BYTES
from onnx_gpu.providers.cuda.values.element_types import FLOAT32, INT32, INT64, UINT8
from onnx_gpu.providers.cuda.values.memory import View, dense_strides
from onnx_gpu.providers.cuda.values.reductions import reduce
from onnx_gpu.providers.cuda.values.scalars import Scalar, apply, as_index, cast, select, value_of
from onnx_gpu.providers.cuda.values.tensor import Coordinates, Tensor, define
from onnx_gpu.providers.cuda.values.views import broadcast_to, elementwise, reshape, swap_last_axes

# Up to this many rows, unpacking the weights for every four is cheaper than writing and reading them as floats.
_FEW_ROWS = 4 * ROWS_AT_ONCE
_FEW_ROWS_BY_FORMULA = 8  # the same, where each row unpacks them for itself

# How a warp of `PackedWeights` covers a tile.
_TILE_COLUMNS = 16
_LANES_ALONG = 8


@operators.register("MatMulNBits", domain=MICROSOFT)
def matmul_nbits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    group_indices: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    bits: int,
    block_size: int,
    accuracy_level: int,  # the least that will do; the input's own type meets them all
    weight_prepacked: int,
    builder: Builder,
    node: ir.Node,
) -> Tensor:
    check_not_prepacked(weight_prepacked)
    are_packed = zero_points is not None and zero_points.dtype == UINT8
    shapes = shapes_of(a, b, scales, zero_points, group_indices, bias)
    block_count = nbits_block_count(shapes, are_packed, K, N, bits, block_size)

    def by_column(tensor: Tensor) -> Tensor:
        return reshape(tensor, (N, tensor.size // N))

    def weight(column: Index, at: Index) -> Scalar:
        block = floor_divide(at, block_size)
        if group_indices is not None:
            block = position_on_axis(reshape(group_indices, [group_indices.size])[[at]], block_count, node)
        zero = _code(by_column(zero_points), (column, block), bits) if zero_points else 1 << (bits - 1)
        return (_code(by_column(b), (column, at), bits) - zero) * by_column(scales)[column, block]

    rows = math.prod(a.shape[:-1])
    has_whole_packs = block_count * block_size * bits % (8 * VECTOR_BYTES) == 0
    suits_kernel = has_whole_packs and group_indices is None and _is_whole_weight(b)
    if a.is_empty or b.is_empty:
        product = define((*a.shape[:-1], N), a.dtype, lambda _: 0)
    elif suits_kernel and rows <= _FEW_ROWS:
        tiling = _packed_tiling(b, by_column(scales), zero_points and by_column(zero_points), bits, block_size)
        x, addend = reshape(a, (rows, K)), bias and reshape(bias, [N])
        return reshape(few_rows_gemm(x, tiling, N, addend, builder=builder, nodes=[node]), (*a.shape[:-1], N))
    elif not suits_kernel and rows <= _FEW_ROWS_BY_FORMULA:
        product = _product_of_few_rows(a, weight, N, builder)
    else:
        weights = builder.dense(define((N, K), a.dtype, lambda index: weight(*index)))  # only for this product's time
        product = matmul(a, swap_last_axes(weights), builder=builder, node=node)
    return product if bias is None else elementwise(Scalar.__add__, product, reshape(bias, [N]))


def _is_whole_weight(codes: Tensor) -> bool:
    view = codes.view
    return view is not None and view.buffer.kind == "weight" and view == View(view.buffer, dense_strides(codes.shape))


def _packed_tiling(codes: Tensor, scales: Tensor, zero_points: Tensor | None, bits: int, block_size: int) -> GemvTiling:
    """Zero points that are integers stay so, which saves the kernel an addition for each weight."""
    if zero_points is None:
        zeros = define(scales.shape, INT32, lambda _: 1 << (bits - 1))
    elif zero_points.dtype == UINT8:
        zeros = define(scales.shape, INT32, lambda index: _unpacked(zero_points, index, bits))
    else:
        zeros = zero_points
    return GemvTiling(
        "packed_gemv.cuh",
        "packed_gemv",
        (bits, block_size),
        (Pointer(codes), Elements(scales), Elements(zeros)),
        tile=_TILE_COLUMNS,
        span=_LANES_ALONG * VECTOR_BYTES * 8 // bits,
        free_cost=ROWS_AT_ONCE,  # a cast, but no more: unpacking leaves no time to spare
    )


def _product_of_few_rows(a: Tensor, weight: Callable[[Index, Index], Scalar], n: int, builder: Builder) -> Tensor:
    builder.materialize(a)
    rows = reshape(a, (math.prod(a.shape[:-1]), a.shape[-1]))
    terms = define((n, *rows.shape), FLOAT32, lambda index: rows[index[1:]] * weight(index[0], index[2]))
    sums = reduce(terms, [2], "add")
    builder.store(sums, range(3))  # a column's rows run one after another, and find its weights in the cache
    return reshape(define((rows.shape[0], n), a.dtype, lambda index: sums[index[1], index[0], 0]), (*a.shape[:-1], n))


@operators.register("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    bits: int,
    block_size: int,
    gather_axis: int,
    quantize_axis: int,
) -> Tensor:
    """An index out of range gives zeros, as in onnxruntime."""
    is_bytes = data.dtype == UINT8
    shapes = data.shape, scales.shape, shapes_of(zero_points)[0]
    tiling = block_gather(*shapes, is_bytes, bits, block_size, gather_axis, quantize_axis)
    axis, blocked, after = tiling.gathered, tiling.blocked, tiling.gathered + indices.rank
    scales, zeros = broadcast_to(scales, tiling.grid), zero_points and broadcast_to(zero_points, tiling.zero_grid)

    def element(index: Coordinates) -> Scalar:
        given, size = cast(indices[index[axis:after]], INT64), value_of(tiling.shape[axis])
        is_valid = (given >= -size) & (given < size)
        row = as_index(select(is_valid, select(given < 0, given + size, given), 0), tiling.shape[axis])
        source = (*index[:axis], row, *index[after:])
        block = (*source[:blocked], floor_divide(source[blocked], tiling.block_size), *source[blocked + 1 :])
        zero = _code(zeros, block, bits) if zeros else 1 << (bits - 1) if is_bytes else 0
        return select(is_valid, (_code(data, source, bits) - zero) * scales[block], 0)

    shape = (*tiling.shape[:axis], *indices.shape, *tiling.shape[axis + 1 :])
    return define(shape, scales.dtype, lambda index: 0 if data.is_empty else element(index))


def _code(tensor: Tensor, index: Sequence[Index], bits: int) -> Scalar:
    """As a float."""
    return cast(_unpacked(tensor, index, bits) if tensor.dtype == UINT8 else tensor[index], FLOAT32)


def _unpacked(packed: Tensor, index: Sequence[Index], bits: int) -> Scalar:
    """Bytes hold several codes along the last axis, lowest bits first."""
    if bits == 8:
        return cast(packed[index], INT32)
    byte, place = divide(index[-1], 8 // bits)
    shifted = apply("shift_right", cast(packed[(*index[:-1], byte)], INT32), value_of(place * bits, INT32))
    return shifted & ((1 << bits) - 1)
