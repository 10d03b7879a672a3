"""Rotary position embedding, alone and as a step of GroupQueryAttention."""

from onnx_gpu.operators.contrib.body import Body, Value
from onnx_gpu.operators.contrib.definition import FLOATS, define


@define(
    "RotaryEmbedding",
    "input:T position_ids:int64 cos_cache:T sin_cache:T -> output:T",
    {"T": FLOATS},
    {"interleaved": 0, "is_packed_batching": 0, "num_heads": 0, "rotary_embedding_dim": 0, "scale": 1.0},
    refused="is_packed_batching",
)
def rotary_embedding(
    op: Body,
    x: Value,
    position_ids: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int,
    num_heads: int,
    rotary_embedding_dim: int,
    scale: float,  # onnxruntime ignores it too
) -> Value:
    if rotary_embedding_dim:
        if not num_heads:
            raise ValueError("rotary_embedding_dim needs num_heads")
        cos, sin = (op.slice(cache, 1, 0, rotary_embedding_dim // 2) for cache in (cos, sin))
    batch, length, width, outer_heads = op.size(x, 0), op.size(x, -2), op.size(x, -1), heads_before_sequence(op, x)
    packed_head_size = op.Div(width, [num_heads]) if num_heads else op.Mul(op.size(cos, 1), [2])
    head_size = op.Where(op.Equal(op.Size(op.Shape(x)), 4), width, packed_head_size)
    inner_heads = op.Div(width, head_size)
    heads = op.Transpose(op.reshape(x, batch, outer_heads, length, inner_heads, head_size), perm=[0, 1, 3, 2, 4])
    heads = op.reshape(heads, batch, op.Mul(outer_heads, inner_heads), length, head_size)
    # A single id is the position of the first token.
    positions = op.Add(position_ids, op.Mul(op.positions(length), op.flag(op.Equal(op.Size(position_ids), 1))))
    y = rotate(op, heads, op.Expand(positions, op.sizes(batch, length)), cos, sin, interleaved)
    y = op.Transpose(op.reshape(y, batch, outer_heads, inner_heads, length, head_size), perm=[0, 1, 3, 2, 4])
    return op.reshape(y, op.Shape(x))


def heads_before_sequence(op: Body, x: Value) -> Value:
    """The heads of [batch, heads, sequence, head size], or 1 for [batch, sequence, hidden]."""
    return op.slice(op.sizes(1, op.Shape(x, start=1, end=-2)), 0, -1)


def rotate(op: Body, heads: Value, positions: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    """The caches' width says how much of each head turns, which the standard operator wants as an attribute."""
    turning = op.Mul(op.size(cos, 1), [2])
    turned = op.RotaryEmbedding(op.slice(heads, 3, 0, turning), cos, sin, positions, interleaved=interleaved)
    return op.Concat(turned, op.slice(heads, 3, turning), axis=3)
