"""GroupedMatMul, the product of a mixture of experts (MoE): each token chooses the matrices that multiply it."""

import onnx_ir as ir

from onnx_gpu.operators.attention import grouped_matmul_shape
from onnx_gpu.operators.inputs import shapes_of
from onnx_gpu.operators.sizes import ceil_div
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.fusion.kernels import Elements, Pointer
from onnx_gpu.providers.cuda.kernels.gemm.simt import simt_gemm
from onnx_gpu.providers.cuda.ops.indexing import position_on_axis
from onnx_gpu.providers.cuda.ops.reductions import sum_over
from onnx_gpu.providers.cuda.registry import operators
from onnx_gpu.providers.cuda.sizes.division import divide, floor_divide
from onnx_gpu.providers.cuda.values.element_types import INT32, compute_type
from onnx_gpu.providers.cuda.values.scalars import Scalar, as_index, at_least, cast, equal, select, value_of
from onnx_gpu.providers.cuda.values.tensor import Coordinates, Tensor, define
from onnx_gpu.providers.cuda.values.views import elementwise, reshape, swap_last_axes

_TILE_ROWS = 64  # of `simt_gemm`
_THREADS = 256

# With fewer choices than this for each group, tiles would be mostly empty, so each choice reads its matrix itself.
_CHOICES_WORTH_A_TILE = 8


@operators.register("GroupedMatMul")
def grouped_matmul(
    x: Tensor,
    weights: Tensor,
    indices: Tensor,
    bias: Tensor | None = None,
    *,
    transB: int,
    builder: Builder,
    node: ir.Node,
) -> Tensor:
    shape = grouped_matmul_shape(x.shape, weights.shape, indices.shape, shapes_of(bias)[0], transB)
    group_count = weights.shape[0]

    def checked(index: Coordinates) -> Scalar:
        return value_of(position_on_axis(indices[index], group_count, node, from_end=False), INT32)

    groups = builder.dense(define(indices.shape, INT32, checked))
    weights = swap_last_axes(weights) if transB else weights
    builder.materialize(x)
    if x.is_empty or weights.is_empty or groups.size < _CHOICES_WORTH_A_TILE * group_count:
        product = _product_by_choice(x, weights, groups)
    else:
        product = _product_by_group(x, weights, groups, builder)

    def element(index: Coordinates) -> Scalar:
        return product[index] + bias[as_index(groups[index[:2]], group_count), index[2]] if bias else product[index]

    return define(shape, x.dtype, element)


def _product_by_choice(x: Tensor, weights: Tensor, groups: Tensor) -> Tensor:
    group_count, k, n = weights.shape

    def term(index: Coordinates) -> Scalar:
        token, choice, column, at = index
        return x[token, at] * weights[as_index(groups[token, choice], group_count), at, column]

    return reshape(sum_over(define((*groups.shape, n, k), compute_type(x.dtype), term), [3]), (*groups.shape, n))


def _product_by_group(x: Tensor, weights: Tensor, groups: Tensor, builder: Builder) -> Tensor:
    """The choices are sorted into tiles of rows, each for one group, and the tiles are a batch of plain products."""
    group_count, k, n = weights.shape
    slot_of_choice, choice_in_slot, group_of_tile = _sorted_into_tiles(groups, group_count, builder)
    tiles = group_of_tile.shape[0]

    def row_element(index: Coordinates) -> Scalar:
        return x[floor_divide(as_index(choice_in_slot[index[:2]], groups.size), groups.shape[1]), index[2]]

    def weight(index: Coordinates) -> Scalar:
        return weights[(as_index(group_of_tile[index[:1]], group_count), *index[1:])]

    rows, matrices = define((tiles, _TILE_ROWS, k), x.dtype, row_element), define((tiles, k, n), x.dtype, weight)
    product = simt_gemm(rows, matrices, builder)

    def element(index: Coordinates) -> Scalar:
        return product[(*divide(as_index(slot_of_choice[index[:2]], tiles * _TILE_ROWS), _TILE_ROWS), index[2])]

    return define((*groups.shape, n), product.dtype, element)


def _sorted_into_tiles(groups: Tensor, group_count: int, builder: Builder) -> tuple[Tensor, Tensor, Tensor]:
    """Each choice's slot; [tiles, rows] of choices, with 0 in an empty slot; and each tile's group."""
    choices = reshape(groups, [groups.size])
    tiles = ceil_div(groups.size, _TILE_ROWS) + group_count - 1  # at most, since each group's last may be nearly empty

    def row_sums(terms: Tensor) -> Tensor:
        return builder.dense(reshape(sum_over(terms, [1]), terms.shape[:1]))

    def is_chosen(index: Coordinates) -> Scalar:
        return cast(equal(choices[index[1:]], value_of(index[0], INT32)), INT32)

    def earlier_tiles(index: Coordinates) -> Scalar:
        return select(at_least(index[1], index[0]), 0, (counts[index[1:]] + (_TILE_ROWS - 1)) / _TILE_ROWS)

    def has_begun(index: Coordinates) -> Scalar:
        return cast(first_tile[index[1:]] <= value_of(index[0], INT32), INT32)

    counts = row_sums(define((group_count, groups.size), INT32, is_chosen))
    first_tile = row_sums(define((group_count, group_count), INT32, earlier_tiles))
    group_of_tile = elementwise(lambda begun: begun - 1, row_sums(define((tiles, group_count), INT32, has_begun)))
    slot_of_choice = builder.empty(groups.shape, INT32)
    choice_in_slot = builder.copy(define((tiles, _TILE_ROWS), INT32, lambda _: 0))
    next_slot = builder.copy(elementwise(lambda tile: tile * _TILE_ROWS, first_tile))
    pointers = [Pointer(each, written=True) for each in (choice_in_slot, next_slot)]
    builder.launch(
        "moe_routing.cuh",
        "fill_buckets",
        [Pointer(slot_of_choice, read=False, written=True), *pointers, Elements(choices), groups.size],
        blocks=ceil_div(groups.size, _THREADS),
        threads=_THREADS,
    )
    return slot_of_choice, choice_in_slot, group_of_tile
