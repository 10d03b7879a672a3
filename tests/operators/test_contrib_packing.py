"""Packed batches and position biases. onnxruntime runs these only on a GPU, so the references are written here."""

import itertools
import math

import numpy as np
import pytest

from onnx_gpu import errors
from tests.operators.onnxruntime_oracle import MICROSOFT, onnxruntime_node
from tests.support import assert_same, node_model, on_both_providers, open_session, random_array, run_node

pytestmark = on_both_providers

HEADS = 2


def layout(counts, length):
    """The token offsets and the cumulative lengths."""
    is_padding = np.arange(length) >= np.array(counts)[:, None]
    offsets = np.argsort(is_padding, axis=None, kind="stable").reshape(is_padding.shape)
    return offsets.astype(np.int32), np.cumsum([0, *counts], dtype=np.int32)


def run_each(provider, op_type, runs, **details):
    """In one session, with every size dynamic."""
    session = open_session(node_model(op_type, runs[0], dynamic=True, **details, **MICROSOFT)[0], provider)
    return [session.run(None, node_model(op_type, inputs, **details)[1]) for inputs in runs]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_padding_is_removed_and_restored(provider, dtype):
    batches = [([1, 2, 4], 4), ([3, 0, 5, 0], 6), ([2, 2], 2), ([0, 0], 3), ([1], 1)]
    inputs = [[random_array((len(counts), length, 5), dtype), np.int32(counts)] for counts, length in batches]
    removed = run_each(provider, "RemovePadding", inputs, outputs=4)
    restored = run_each(provider, "RestorePadding", [outputs[:2] for outputs in removed])
    for (x, counts), got, (back,) in zip(inputs, removed, restored, strict=True):
        is_token = np.arange(x.shape[1]) < counts[:, None]
        assert_same(got, [x[is_token], *layout(counts, x.shape[1]), counts.max(keepdims=True)], rtol=0, atol=0)
        assert_same(back, x * is_token[..., None], rtol=0, atol=0)


def test_tokens_are_restored_in_any_order(provider):
    tokens, offsets = random_array((3, 2)), np.int32([[3, 0], [2, 1]])
    want = np.float32([[tokens[1], [0, 0]], [tokens[2], tokens[0]]])
    assert_same(run_node(provider, "RestorePadding", [tokens, offsets], **MICROSOFT), [want])


@pytest.mark.parametrize("count", [5, -1])
def test_a_count_that_does_not_fit_the_length_is_an_error(provider, count):
    with pytest.raises(errors.OnnxGpuError, match=r"tested.*out of range"):
        run_node(provider, "RemovePadding", [random_array((2, 4, 3)), np.int32([2, count])], outputs=4, **MICROSOFT)


def attention_by_sequence(q, k, v, starts, bias, **attributes):
    results = []
    for row, (first, end) in enumerate(itertools.pairwise(starts)):
        own_bias = None if bias is None else bias[[row % len(bias)], :, : end - first, : end - first]
        inputs = [*(each[None, first:end] for each in (q, k, v)), None, None, own_bias]
        if first < end:
            results += onnxruntime_node("MultiHeadAttention", inputs, num_heads=HEADS, **attributes, **MICROSOFT)
    return np.concatenate(results, axis=1)[0]


@pytest.mark.parametrize(
    ("widths", "bias_shape", "attributes"),
    [([8, 8, 8], None, {}), ([8, 8, 4], (4, HEADS, 7, 7), {"scale": 0.2}), ([8, 8, 8], (1, 1, 7, 7), {})],
)
def test_packed_attention(provider, widths, bias_shape, attributes):
    offsets, starts = layout([6, 0, 1, 4], 7)
    x, weights, shift = map(random_array, [(11, 5), (5, sum(widths)), (sum(widths),)])
    bias = bias_shape and random_array(bias_shape)
    want = attention_by_sequence(*np.split(x @ weights + shift, [8, 16], axis=1), starts, bias, **attributes)
    details = {"num_heads": HEADS, "qkv_hidden_sizes": None if widths[2] == 8 else widths, **attributes, **MICROSOFT}
    got = run_node(provider, "PackedAttention", [x, weights, shift, offsets, starts, bias], **details)
    assert_same(got, [want], atol=1e-5)


@pytest.mark.parametrize(
    ("is_one_input", "has_shift", "value_width", "bias_shape"),
    [
        (False, True, 4, (1, HEADS, 5, 5)),
        (False, False, 8, (3, 1, 5, 5)),
        (True, True, 8, None),
        (False, False, 2 * 260, (3, HEADS, 5, 5)),  # too wide for the attention kernel
    ],
)
def test_packed_multi_head_attention(provider, is_one_input, has_shift, value_width, bias_shape):
    offsets, starts = layout([2, 5, 3], 5)
    qkv = [random_array((10, width), seed=seed) for seed, width in enumerate((8, 8, value_width))]
    shifts = [random_array(each.shape[1:], seed=seed) * has_shift for seed, each in enumerate(qkv)]
    bias = bias_shape and random_array(bias_shape)
    want = attention_by_sequence(*map(np.add, qkv, shifts), starts, bias)
    if is_one_input:
        qkv = [np.stack([each.reshape(10, HEADS, -1) for each in qkv], axis=2), None, None]
    inputs = [*qkv, np.concatenate(shifts) if has_shift else None, offsets, starts, bias]
    got = run_node(provider, "PackedMultiHeadAttention", inputs, num_heads=HEADS, mask_filter_value=-1.0, **MICROSOFT)
    assert_same(got, [want], atol=1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 3e-3)])
def test_packed_sequences_may_straddle_tiles_and_change_between_runs(provider, dtype, tolerance):
    runs = [
        [*(random_array((sum(counts), 32), dtype, seed) for seed in range(3)), None, *layout(counts, max(counts) + 1)]
        for counts in ([3, 140, 1, 0, 17], [70, 9], [1])
    ]
    results = run_each(provider, "PackedMultiHeadAttention", runs, num_heads=HEADS)
    for inputs, got in zip(runs, results, strict=True):
        want = attention_by_sequence(*map(np.float32, inputs[:3]), inputs[5], None)
        assert_same(got, [want.astype(dtype)], rtol=tolerance, atol=tolerance)


def test_a_batch_may_have_no_tokens(provider):
    empty = np.zeros((0, 8), np.float32)
    inputs = [empty, empty, empty, None, *layout([0, 0], 3)]
    assert_same(run_node(provider, "PackedMultiHeadAttention", inputs, num_heads=HEADS, **MICROSOFT), [empty])


def test_an_offset_beyond_the_batch_is_an_error(provider):
    x, (offsets, starts) = random_array((3, 8)), layout([1, 2], 2)
    inputs = [x, x, x, None, offsets + 4, starts]
    with pytest.raises(errors.OnnxGpuError, match=r"tested.*out of range"):
        run_node(provider, "PackedMultiHeadAttention", inputs, num_heads=HEADS, **MICROSOFT)


def bucket_of(ahead, count, max_distance, is_bidirectional):
    if is_bidirectional:
        return bucket_of(-abs(ahead), count // 2, max_distance, False) + count // 2 * (ahead > 0)
    distance, exact = max(-ahead, 0), count // 2
    if distance < exact:
        return distance
    return min(exact + int(math.log2(distance / exact) / math.log2(max_distance / exact) * (count - exact)), count - 1)


@pytest.mark.parametrize("is_bidirectional", [0, 1])
@pytest.mark.parametrize(
    ("count", "max_distance", "shape", "dtype"), [(32, 128, (), np.float32), (10, 19, (1,), np.float16)]
)
def test_relative_position_bias(provider, is_bidirectional, count, max_distance, shape, dtype):
    by_head, lengths = random_array((3, count), dtype), (max_distance + 3, 1, 4)
    runs = [[by_head.reshape(count, 3), *[np.full(shape, length)] * 2] for length in lengths]
    attributes = {"max_distance": max_distance, "is_bidirectional": is_bidirectional}
    for length, got in zip(lengths, run_each(provider, "RelativePositionBias", runs, **attributes), strict=True):
        ahead = np.arange(length) - np.arange(length)[:, None]
        assert_same(got, [by_head[None, :, np.vectorize(bucket_of)(ahead, count, **attributes)]], rtol=0, atol=0)


@pytest.mark.parametrize(("is_packed", "dtype"), [(False, np.float32), (True, np.float32), (True, np.float16)])
def test_gated_relative_position_bias(provider, is_packed, dtype):
    shapes = (2, 3, 8), (8,), (1, HEADS, 3, 3), (4, 6), (6,), (1, HEADS, 1, 1)
    inputs = [random_array(shape, dtype) for shape in shapes]
    query, query_bias, position_bias, weight, bias, scales = map(np.float32, inputs)
    is_token = np.arange(3) < np.array([[2], [3]]) if is_packed else np.ones((2, 3), bool)
    heads = ((query + query_bias) * is_token[..., None]).reshape(2, 3, HEADS, 4).swapaxes(1, 2)
    gates = 1 / (1 + np.exp(-(heads @ weight + bias).reshape(2, HEADS, 3, 2, 3).sum(-1)))
    want = (gates[..., :1] * (gates[..., 1:] * scales - 1) + 2) * position_bias
    if is_packed:
        inputs = [inputs[0][is_token], *inputs[1:], layout([2, 3], 3)[0]]
    got = run_node(provider, "GatedRelativePositionBias", inputs, num_heads=HEADS, **MICROSOFT)
    assert_same(got, [want.astype(dtype)], rtol=max(1e-5, np.finfo(dtype).eps))
