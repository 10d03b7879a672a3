"""Operators on a packed batch, whose sequences lie end to end as [tokens, hidden], without their padding.

`token_offset` is [batch, length]. Read in order, it has each token's position in the flattened padded batch, and then
the positions of the padding. `starts` is [batch + 1]: each sequence's first token, and then the number of tokens.
"""

from collections.abc import Sequence

import numpy as np

from onnx_gpu.operators.contrib.attention import split_projection
from onnx_gpu.operators.contrib.body import Body, Value
from onnx_gpu.operators.contrib.definition import FLOATS, INT, INTERNAL, INTS, Required, define

_T = {"T": FLOATS}
_HEADS = {"num_heads": Required(INT), "scale": 0.0}
_LAYOUT = "token_offset:int32 cumulative_sequence_length:int32 attention_bias?:T"


@define(
    "RemovePadding",
    "input:T sequence_token_count:int32 -> output:T token_offset:int32 cumulated_seq_len:int32 max_seq_len:int32",
    _T,
)
def remove_padding(op: Body, x: Value, token_counts: Value) -> tuple[Value, ...]:
    batch, length = op.size(x, 0), op.size(x, 1)
    counts = _checked(op, op.reshape(op.cast(token_counts, np.int64), batch), op.Add(length, 1))
    starts = op.CumSum(op.Pad(counts, [1, 0]), 0)
    total = op.slice(starts, 0, -1)

    places = op.positions(op.Mul(batch, length))
    columns, before = op.positions(length), op.Unsqueeze(op.slice(starts, 0, 0, -1), [1])
    through = op.Unsqueeze(op.slice(starts, 0, 1), [1])
    as_token = op.Add(before, columns)
    as_padding = op.Add(total, op.Sub(op.reshape(places, batch, length), through))
    order = op.Reshape(op.Where(op.Less(as_token, through), as_token, as_padding), [-1])
    offsets = op.ScatterElements(places, order, places)

    tokens = op.Gather(op.Flatten(x, axis=2), op.slice(offsets, 0, 0, total))
    longest = op.ReduceMax(op.Pad(counts, [1, 0]))
    return tokens, *(op.cast(each, np.int32) for each in (op.reshape(offsets, batch, length), starts, longest))


@define("RestorePadding", "input:T token_offset:int32 -> output:T", _T)
def restore_padding(op: Body, tokens: Value, token_offset: Value) -> Value:
    return padded_with_zeros(op, tokens, token_offset, op.dtype(tokens))


def padded_with_zeros(op: Body, tokens: Value, token_offset: Value, dtype: np.dtype) -> Value:
    width = op.size(tokens, 1)
    zeros = op.Expand(op.constant(0, dtype), op.sizes(op.ReduceProd(op.Shape(token_offset)), width))
    places = op.Unsqueeze(op.cast(_of_tokens(op, token_offset, op.size(tokens, 0)), np.int64), [1])
    return op.reshape(op.ScatterND(zeros, places, tokens), op.Shape(token_offset), width)


@define("PackedAttention", f"input:T weights:T bias:T {_LAYOUT} -> output:T", _T, _HEADS | {"qkv_hidden_sizes": INTS})
def packed_attention(
    op: Body,
    x: Value,
    weights: Value,
    bias: Value,
    *layout: Value,
    num_heads: int,
    scale: float,
    qkv_hidden_sizes: Sequence[int] = (),
) -> Value:
    qkv = split_projection(op, op.Add(op.MatMul(x, weights), bias), qkv_hidden_sizes)
    return _attend(op, qkv, *layout, num_heads=num_heads, scale=scale)


@define(
    "PackedMultiHeadAttention",
    f"query:T key?:T value?:T bias?:T {_LAYOUT} -> output:T",
    _T,
    _HEADS | {"mask_filter_value": -10000.0},
)
def packed_multi_head_attention(
    op: Body,
    query: Value,
    key: Value | None,
    value: Value | None,
    bias: Value | None,
    *layout: Value,
    num_heads: int,
    scale: float,
    mask_filter_value: float,  # there is no padding to fill with it
) -> Value:
    if (key is None) != (value is None):
        raise ValueError("key and value must be given together")
    # On its own, `query` is [tokens, heads, 3, head size].
    qkv = [query, key, value] if key and value else [op.Flatten(op.Gather(query, at, axis=2)) for at in range(3)]
    if bias:
        shifts = op.outputs_of("Split", 3, bias, op.sizes(*(op.size(each, -1) for each in qkv)))
        qkv = list(map(op.Add, qkv, shifts))
    return _attend(op, qkv, *layout, num_heads=num_heads, scale=scale)


def _attend(
    op: Body, qkv: Sequence[Value], token_offset: Value, starts: Value, bias: Value | None = None, **heads: float
) -> Value:
    batch, length = op.size(token_offset, 0), op.size(token_offset, 1)
    # From nothing of the layer's own, so that all layers share it.
    sequences = _checked(op, op.Div(op.cast(token_offset, np.int64), length), batch)
    sequences = _of_tokens(op, sequences, op.size(qkv[0], 0))
    bias = bias and op.reshape(bias, op.Shape(bias, end=2), length, length)  # which checks its shape
    return op.VarlenAttention(*qkv, sequences, op.reshape(starts, op.Add(batch, 1)), bias, domain=INTERNAL, **heads)


@define(
    "VarlenAttention",
    "query:T key:T value:T sequences:int64 starts:int32 attention_bias?:T -> output:T",
    _T,
    _HEADS,
    domain=INTERNAL,
)
def varlen_attention(
    op: Body,
    q: Value,
    k: Value,
    v: Value,
    sequences: Value,
    starts: Value,
    bias: Value | None = None,
    *,
    num_heads: int,
    scale: float,
) -> Value:
    """Each token attends to its own sequence, whose number is in `sequences`. The bias is the padded batch's.

    This body pads the batch again, which the CUDA provider need not.
    """
    count, starts = op.size(q, 0), op.cast(starts, np.int64)
    firsts = op.slice(starts, 0, 0, -1)
    lengths = op.Sub(op.slice(starts, 0, 1), firsts)
    length = op.size(bias, 3) if bias else op.Min(op.ReduceMax(op.Pad(lengths, [1, 0])), count)
    rows = op.Min(op.Add(op.Unsqueeze(firsts, [1]), op.positions(length)), count)
    padded = (op.Gather(op.Pad(each, [0, 1], None, [0]), rows) for each in (q, k, v))
    heads = {"q_num_heads": num_heads, "kv_num_heads": num_heads}
    y = op.Attention(*padded, bias, None, None, lengths, scale=scale or None, **heads)
    columns = op.Sub(op.positions(count), op.Gather(firsts, sequences))
    return op.Gather(op.Flatten(y, axis=2), op.Add(op.Mul(sequences, length), columns))


def _of_tokens(op: Body, like_token_offset: Value, count: Value) -> Value:
    return op.reshape(op.slice(op.Reshape(like_token_offset, [-1]), 0, 0, count), count)


def _checked(op: Body, numbers: Value, limit: Value) -> Value:
    """Each is looked up among those from 0 up to `limit`, so that any other is reported as a bad index."""
    return op.Gather(op.positions(limit), op.Where(op.Less(numbers, 0), limit, numbers))
