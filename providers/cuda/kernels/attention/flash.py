"""FlashAttention: one kernel that stores no scores, or two with split-KV when decoding. See docs/attention.md."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnx_gpu.operators.sizes import Size, ceil_div
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.fusion.kernels import Argument, Elements, Pointer
from onnx_gpu.providers.cuda.kernels.attention.gqa import is_same_for_the_batch, without_repeated_heads
from onnx_gpu.providers.cuda.kernels.attention.known_answer import TensorCoreAttention
from onnx_gpu.providers.cuda.kernels.attention.tiling import Tiling, choose_tiling
from onnx_gpu.providers.cuda.sizes.division import divide, floor_divide
from onnx_gpu.providers.cuda.sizes.polynomial import exact_quotient, from_terms, plain, terms_of
from onnx_gpu.providers.cuda.target import VECTOR_BYTES
from onnx_gpu.providers.cuda.values.element_types import BFLOAT16, FLOAT16, FLOAT32, INT64, DType
from onnx_gpu.providers.cuda.values.memory import View
from onnx_gpu.providers.cuda.values.scalars import Scalar, Supplied, clamp, value_of
from onnx_gpu.providers.cuda.values.tensor import Coordinates, Tensor, define, in_view
from onnx_gpu.providers.cuda.values.views import broadcast_to, narrow, reshape, transpose

_LARGEST_HEAD = 256
_MAX_DECODED_QUERIES = 8
_DECODING_WAVES = 2
_TILES_NOT_WORTH_SPLITTING = 4  # about what a second launch costs
_MERGE_THREADS = 128


def can_fuse_attention(dtype: DType, head_size: Size, value_size: Size) -> bool:
    sizes = head_size, value_size
    return dtype in (FLOAT16, BFLOAT16, FLOAT32) and all(1 <= size <= _LARGEST_HEAD for size in sizes)


def why_not_trusted(dtype: DType, builder: Builder) -> str | None:
    if (
        builder.target.uses_tensor_cores(dtype)
        and TensorCoreAttention(dtype, builder.target.architecture) in builder.choices.untrusted
    ):
        return "the attention kernel failed its known-answer check on this card"
    return None


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score: Callable[[Scalar, Coordinates], Scalar],
    *,
    hidden_rows_are_zero: bool,
    builder: Builder,
    nodes: Sequence[ir.Node],
    key_range: Callable[[Coordinates], tuple[Scalar, Scalar]] | None = None,
    nan_weights_are_zero: bool = False,
) -> Tensor:
    """softmax(score(q * transpose(k))) * v, on tensors of [batch, heads, sequence, size] that are not empty.

    Neighbouring heads of `q` may share one of `k` and `v`. In memory, the result is [batch, queries, heads, size].

    `score` turns a float32 product at (batch, head, query, key) into its logit. `key_range` gives the keys that a
    (batch, query) sees, as int64 [first, end); neither bound may decrease with the query. Keys before the first query's
    range and after the last's are never read.

    Where Softmax would give a row of NaN, so does this, but for two cases: `hidden_rows_are_zero` gives zeros if all
    the row's logits are -inf, and `nan_weights_are_zero` gives zeros whatever the cause.
    """
    k, v = without_repeated_heads(k, v)
    (batch, heads, queries, head_size), (_, kv_heads, keys, value_size) = q.shape, v.shape
    if key_range is None and is_same_for_the_batch(k) and is_same_for_the_batch(v):  # so it is only more queries

        def score_of_row(product: Scalar, index: Coordinates) -> Scalar:
            row, query = divide(index[2], queries)
            return score(product, (row, index[1], query, index[3]))

        stacked = flash_attention(
            reshape(transpose(q, (1, 0, 2, 3)), (1, heads, batch * queries, head_size)),
            narrow(k, 0, 0, 1),
            narrow(v, 0, 0, 1),
            score_of_row,
            hidden_rows_are_zero=hidden_rows_are_zero,
            builder=builder,
            nodes=nodes,
            nan_weights_are_zero=nan_weights_are_zero,
        )
        return transpose(reshape(stacked, (heads, batch, queries, value_size)), (1, 0, 2, 3))

    head_size, value_size, group = int(head_size), int(value_size), heads // kv_heads
    is_decoding = plain(queries) != plain(keys) and queries <= _MAX_DECODED_QUERIES
    problems, rows = batch * kv_heads, queries * group
    tiling = choose_tiling(
        q.dtype, head_size, value_size, problems, rows, is_decoding=is_decoding, target=builder.target
    )
    if tiling.on_tensor_cores:
        builder.kernel_families.add(TensorCoreAttention(q.dtype, builder.target.architecture))
    blocks = problems * ceil_div(rows, tiling.rows)
    splits = _split_count(blocks, keys, tiling, builder) if is_decoding else 1

    k, v = _in_memory(k, builder), _in_memory(v, builder)
    product = Supplied(FLOAT32)
    logits = define((batch, heads, queries, keys), FLOAT32, lambda index: score(product, index))
    problem = [
        *(argument for x in (q, k, v) for argument in _input_arguments(x, builder)),
        Elements(logits, supplied=product),
        *(Elements(_key_bound(side, key_range, batch, queries, keys)) for side in range(2)),
        *(batch, kv_heads, group, queries),
    ]

    def attend(function: str, *results: Argument) -> None:
        builder.launch(
            "attention.cuh",
            function,
            [*results, *problem],
            blocks=blocks * splits,
            threads=tiling.threads,
            shared_bytes=tiling.shared_bytes,
            tensor_cores=tiling.on_tensor_cores,
            nodes=nodes,
        )

    result = builder.empty((batch, queries, heads, value_size), q.dtype)
    out = Pointer(result, read=False, written=True)
    zeros = "ZeroRows::" + ("all_nan" if nan_weights_are_zero else "hidden" if hidden_rows_are_zero else "none")
    if plain(splits) == 1:
        attend(f"attention<{tiling.c_type}, {zeros}>", out)
    else:
        all_rows = batch * queries * heads
        records = builder.empty((all_rows, splits, tiling.record_size), FLOAT32)
        attend(f"split_attention<{tiling.c_type}>", Pointer(records, read=False, written=True), splits)
        warps = all_rows * ceil_div(value_size * q.dtype.itemsize, 4 * VECTOR_BYTES)
        builder.launch(
            "attention_partials.cuh",
            f"merge_attention<{value_size}, {zeros}>",
            [out, Pointer(records), all_rows, splits],
            blocks=ceil_div(warps, _MERGE_THREADS // 32),
            threads=_MERGE_THREADS,
            nodes=nodes,
        )
    return transpose(result, (0, 2, 1, 3))


def _in_memory(x: Tensor, builder: Builder) -> Tensor:
    """For keys and values, which each tile of queries reads again."""
    if builder.view_of(x) is not None:
        return x
    stored = narrow(x, 0, 0, 1) if is_same_for_the_batch(x) else x
    builder.store(stored, range(4))
    return broadcast_to(stored, x.shape)


def _split_count(blocks: Size, keys: Size, tiling: Tiling, builder: Builder) -> Size:
    """Enough to fill the GPU. A length that varies has no say, so a growing cache keeps its plan and its grid."""
    # The 4 keeps the splits of very few blocks, and so the work of merging them, in bounds.
    splits = builder.guards.wrap(1 + floor_divide(_DECODING_WAVES * builder.target.wave, blocks + 4))
    if not isinstance(keys, int):
        return splits
    tiles = ceil_div(keys, tiling.keys)
    if tiles <= _TILES_NOT_WORTH_SPLITTING:
        return 1
    return min(splits, tiles) if isinstance(splits, int) else splits


def _key_bound(
    side: int, key_range: Callable[[Coordinates], tuple[Scalar, Scalar]] | None, batch: Size, queries: Size, keys: Size
) -> Tensor:
    def bound(index: Coordinates) -> Scalar:
        return clamp(key_range(index)[side], 0, keys) if key_range else value_of((0, keys)[side])

    return define((batch, queries), INT64, bound)


def _input_arguments(x: Tensor, builder: Builder) -> tuple[Argument, Argument]:
    """The fields of an `AttentionInput`: an address and where each row starts, or else just the elements."""
    view = builder.view_of(x)
    if view is None or not _has_aligned_rows(view, x.shape[3]):
        return Elements(x), 0
    starts = define(x.shape[:3], INT64, lambda index: value_of(view.position((*index, 0))))
    return Pointer(in_view(view, x.shape)), Elements(starts)


def _has_aligned_rows(view: View, size: Size) -> bool:
    """Whether every row is whole chunks, at every shape. `size` is pinned, so its multiples count though symbolic."""
    width = VECTOR_BYTES // view.buffer.dtype.itemsize
    if not view.buffer.is_aligned or view.strides[3] != 1 or int(size) % width:
        return False
    uneven = (
        from_terms({atoms: factor for atoms, factor in terms_of(step).items() if factor % width})
        for step in (view.offset, *view.strides[:3])
    )
    return all(exact_quotient(step, plain(size)) is not None for step in uneven)
