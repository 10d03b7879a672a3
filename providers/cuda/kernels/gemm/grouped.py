"""The grouped GEMM of a mixture of experts (MoE), as a batch of plain ones."""

from typing import NamedTuple

import onnx_ir as ir

from onnx_gpu.operators.sizes import ceil_div
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.fusion.kernels import Elements, Pointer
from onnx_gpu.providers.cuda.kernels.candidates import Candidate, build_first, ranked
from onnx_gpu.providers.cuda.kernels.gemm.select import multiply_gathered
from onnx_gpu.providers.cuda.kernels.gemm.simt import TILE_ROWS
from onnx_gpu.providers.cuda.kernels.reductions import reduce
from onnx_gpu.providers.cuda.sizes.division import divide, floor_divide
from onnx_gpu.providers.cuda.values.element_types import INT32
from onnx_gpu.providers.cuda.values.scalars import Scalar, as_index, at_least, cast, equal, select, value_of
from onnx_gpu.providers.cuda.values.tensor import Coordinates, Tensor, define
from onnx_gpu.providers.cuda.values.views import elementwise, reshape

_THREADS = 256

# With fewer choices than this for each group, tiles would be mostly empty, so each choice reads its matrix itself.
_CHOICES_WORTH_A_TILE = 8


class GroupedGemm(NamedTuple):
    """Each token of [tokens, k] is multiplied by those of [groups, k, n] that its row of [tokens, choices] names."""

    x: Tensor
    weights: Tensor
    groups: Tensor
    node: ir.Node


def multiply_grouped(problem: GroupedGemm, builder: Builder) -> Tensor:
    builder.materialize(problem.x)
    candidates = [
        Candidate[GroupedGemm]("gemm_by_group", lambda *_: True, _by_group, _fills_tiles),
        Candidate[GroupedGemm]("gemm_by_choice", lambda *_: True, _by_choice),
    ]
    return build_first(ranked(candidates, problem, problem.node, builder), problem, builder)


def _fills_tiles(problem: GroupedGemm, builder: Builder) -> bool:
    return bool(problem.groups.size >= _CHOICES_WORTH_A_TILE * problem.weights.shape[0])


def _by_choice(problem: GroupedGemm, builder: Builder) -> Tensor:
    x, weights, groups, node = problem
    group_count, k, n = weights.shape

    def weight(index: Coordinates) -> Scalar:
        return weights[(as_index(groups[index[:2]], group_count), *index[2:])]

    rows = define((*groups.shape, 1, k), x.dtype, lambda index: x[index[0], index[3]])
    product = multiply_gathered(rows, define((*groups.shape, k, n), x.dtype, weight), node, builder)
    return reshape(product, (*groups.shape, n))


def _by_group(problem: GroupedGemm, builder: Builder) -> Tensor:
    """The choices are sorted into tiles of rows, each for one group, and the tiles are a batch of plain products."""
    x, weights, groups, node = problem
    group_count, k, n = weights.shape
    slot_of_choice, choice_in_slot, group_of_tile = _sorted_into_tiles(groups, group_count, builder)
    tiles = group_of_tile.shape[0]

    def row_element(index: Coordinates) -> Scalar:
        return x[floor_divide(as_index(choice_in_slot[index[:2]], groups.size), groups.shape[1]), index[2]]

    def weight(index: Coordinates) -> Scalar:
        return weights[(as_index(group_of_tile[index[:1]], group_count), *index[1:])]

    rows, matrices = define((tiles, TILE_ROWS, k), x.dtype, row_element), define((tiles, k, n), x.dtype, weight)
    product = multiply_gathered(rows, matrices, node, builder)

    def element(index: Coordinates) -> Scalar:
        return product[(*divide(as_index(slot_of_choice[index[:2]], tiles * TILE_ROWS), TILE_ROWS), index[2])]

    return define((*groups.shape, n), product.dtype, element)


def _sorted_into_tiles(groups: Tensor, group_count: int, builder: Builder) -> tuple[Tensor, Tensor, Tensor]:
    """Each choice's slot; [tiles, rows] of choices, with 0 in an empty slot; and each tile's group."""
    choices = reshape(groups, [groups.size])
    tiles = ceil_div(groups.size, TILE_ROWS) + group_count - 1  # at most, since each group's last may be nearly empty

    def row_sums(terms: Tensor) -> Tensor:
        return builder.dense(reshape(reduce("add", terms, [1], builder), terms.shape[:1]))

    def is_chosen(index: Coordinates) -> Scalar:
        return cast(equal(choices[index[1:]], value_of(index[0], INT32)), INT32)

    def earlier_tiles(index: Coordinates) -> Scalar:
        return select(at_least(index[1], index[0]), 0, (counts[index[1:]] + (TILE_ROWS - 1)) / TILE_ROWS)

    def has_begun(index: Coordinates) -> Scalar:
        return cast(first_tile[index[1:]] <= value_of(index[0], INT32), INT32)

    counts = row_sums(define((group_count, groups.size), INT32, is_chosen))
    first_tile = row_sums(define((group_count, group_count), INT32, earlier_tiles))
    group_of_tile = elementwise(lambda begun: begun - 1, row_sums(define((tiles, group_count), INT32, has_begun)))
    slot_of_choice = builder.empty(groups.shape, INT32)
    choice_in_slot = builder.copy(define((tiles, TILE_ROWS), INT32, lambda _: 0))
    next_slot = builder.copy(elementwise(lambda tile: tile * TILE_ROWS, first_tile))
    pointers = [Pointer(each, written=True) for each in (choice_in_slot, next_slot)]
    builder.launch(
        "moe_routing.cuh",
        "fill_buckets",
        [Pointer(slot_of_choice, read=False, written=True), *pointers, Elements(choices), groups.size],
        blocks=ceil_div(groups.size, _THREADS),
        threads=_THREADS,
    )
    return slot_of_choice, choice_in_slot, group_of_tile
