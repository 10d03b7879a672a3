"""Biases of attention that depend on how far a key lies from its query."""

import numpy as np

from onnx_gpu.operators.contrib.body import Body, Value
from onnx_gpu.operators.contrib.definition import FLOATS, INT, Required, define
from onnx_gpu.operators.contrib.packing import padded_with_zeros


@define(
    "RelativePositionBias",
    "bias_table:T query_length:int64 key_length:int64 -> output:T",
    {"T": FLOATS},
    {"max_distance": Required(INT), "is_bidirectional": 0},
)
def relative_position_bias(
    op: Body, table: Value, query_length: Value, key_length: Value, *, max_distance: int, is_bidirectional: int
) -> Value:
    """T5's buckets. The table's shape says [buckets, heads], but its elements are in the order of [heads, buckets]."""
    if max_distance < 1:
        raise ValueError(f"max_distance must be positive, not {max_distance}")
    count = op.size(table, 0)
    queries, keys = (op.positions(op.Reshape(length, [1])) for length in (query_length, key_length))
    ahead = op.Sub(keys, op.Unsqueeze(queries, [1]))
    if is_bidirectional == 1:
        half = op.Div(count, 2)
        buckets = op.Add(_bucket(op, op.Abs(ahead), half, max_distance), op.Mul(op.flag(op.Greater(ahead, 0)), half))
    else:
        buckets = _bucket(op, op.Max(op.Neg(ahead), 0), count, max_distance)
    return op.Gather(op.reshape(table, 1, op.size(table, 1), count), buckets, axis=2)


def _bucket(op: Body, distance: Value, count: Value, max_distance: int) -> Value:
    """Half of the buckets hold one distance each. The others widen geometrically, up to `max_distance`."""
    exact = op.Div(count, 2)

    def logarithm(of: Value) -> Value:
        return op.Log(op.Div(op.cast(of, np.float32), op.cast(exact, np.float32)))

    share = op.Div(logarithm(op.Max(distance, exact)), logarithm(op.constant(max_distance)))
    far = op.Add(exact, op.cast(op.Mul(share, op.cast(op.Sub(count, exact), np.float32)), np.int64))
    return op.Where(op.Less(distance, exact), distance, op.Min(far, op.Sub(count, 1)))


@define(
    "GatedRelativePositionBias",
    "query_layer:T query_bias:T rel_pos:T weight:T bias:T eco_a:T token_offset?:int32 -> output:T",
    {"T": FLOATS},
    {"num_heads": Required(INT)},
)
def gated_relative_position_bias(
    op: Body,
    query: Value,
    query_bias: Value,
    position_bias: Value,
    weight: Value,
    bias: Value,
    head_scales: Value,
    token_offset: Value | None = None,
    *,
    num_heads: int,
) -> Value:
    """Each query scales its row of the bias by two gates, each of which sums half of a linear layer's outputs."""
    queries = op.add_present(op.widen(query), query_bias)
    if token_offset:
        queries = padded_with_zeros(op, queries, token_offset, np.dtype(np.float32))
    heads = op.reshape(queries, op.Shape(queries, end=2), num_heads, op.size(weight, 0))
    # The sums are taken over the weights, where they fold into constants.
    weight, bias = (op.Reshape(op.widen(each), shape) for each, shape in ((weight, [0, 2, -1]), (bias, [2, -1])))
    weight, bias = (op.ReduceSum(each, [-1], keepdims=0) for each in (weight, bias))
    gates = op.Transpose(op.Sigmoid(op.Add(op.MatMul(heads, weight), bias)), perm=[0, 2, 1, 3])
    update, reset = op.outputs_of("Split", 2, gates, [1, 1], axis=3)
    one, two = op.constant(1, np.float32), op.constant(2, np.float32)
    factors = op.Add(op.Mul(update, op.Sub(op.Mul(reset, op.widen(head_scales)), one)), two)
    return op.narrow(op.Mul(factors, op.widen(position_bias)), query)
