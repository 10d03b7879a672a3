import numpy as np
import pytest

from onnx_gpu import errors
from tests.operators.onnxruntime_oracle import assert_like_onnxruntime, onnxruntime_node
from tests.support import assert_same, on_both_providers, random_array, run_node

pytestmark = on_both_providers

Q, K, V = random_array((2, 4, 3, 8)), random_array((2, 2, 5, 8)), random_array((2, 2, 5, 6))


def attend(q, k, v, visible):
    k, v = (np.repeat(each, q.shape[1] // k.shape[1], axis=1).astype(np.float64) for each in (k, v))
    weights = np.exp(q @ k.swapaxes(2, 3) / np.sqrt(q.shape[3])) * visible
    return (weights / np.maximum(weights.sum(axis=3, keepdims=True), 1e-300) @ v).astype(q.dtype)


@pytest.mark.parametrize("shape", [(3, 5), (4, 1, 5), (2, 1, 3, 5), (3, 2)])
def test_boolean_masks_broadcast_and_may_be_short(provider, shape):
    mask = random_array(shape, bool)
    padded = np.pad(mask, [(0, 0)] * (len(shape) - 1) + [(0, 5 - shape[-1])])
    assert_same(run_node(provider, "Attention", [Q, K, V, mask], opset=24), [attend(Q, K, V, padded)])


def test_the_unused_part_of_a_cache_may_hold_anything(provider):
    lengths = np.array([4, 2])
    ends, keys = lengths[:, None, None, None], np.arange(5)
    k, v = (np.where(keys[:, None] < ends, each, np.nan) for each in (K, V))
    got = run_node(provider, "Attention", [Q, k, v, None, None, None, lengths], opset=24, is_causal=1)
    assert_same(got, [attend(Q, K, V, keys <= np.arange(3)[:, None] + ends - 3)])


def test_a_window_counts_from_the_end_of_the_past(provider):
    inputs = [Q, K[:, :, 2:], V[:, :, 2:], None, K[:, :, :2], V[:, :, :2]]
    got = run_node(provider, "Attention", inputs, opset=25, outputs=3, left_window_size=1, right_window_size=1)
    assert_same(got, [attend(Q, K, V, np.abs(np.arange(5) - np.arange(2, 5)[:, None]) <= 1), K, V])


def test_an_empty_past(provider):
    got = run_node(provider, "Attention", [Q, K, V, None, K[:, :, :0], V[:, :, :0]], opset=23, outputs=3)
    assert_same(got, [attend(Q, K, V, True), K, V])


def test_float16_scores_beyond_its_range(provider):
    q, v = np.full((1, 1, 2, 4), 300, np.float16), np.array([[[[1], [3]]]], np.float16)
    assert_same(run_node(provider, "Attention", [q, q, v], opset=23), [np.full_like(v, 2)])


@pytest.mark.parametrize(
    ("inputs", "reason"),
    [
        ([Q[:, :3], K, V], "cannot share"),
        ([Q[0], K[0], V[0]], "number of heads"),
        ([Q, K, V[:, :, :4]], "must have shape"),
    ],
)
def test_malformed_attention(provider, inputs, reason):
    with pytest.raises(errors.Fail, match=reason):
        run_node(provider, "Attention", inputs, opset=23)


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_caches_with_a_batch_of_one(provider, interleaved):
    x, caches = random_array((2, 3, 16)), [random_array((1, 3, 2), seed=seed) for seed in (0, 1)]
    attributes = {"opset": 23, "num_heads": 2, "rotary_embedding_dim": 4, "interleaved": interleaved}
    want = onnxruntime_node("RotaryEmbedding", [x, *(each.repeat(2, axis=0) for each in caches)], **attributes)
    assert_same(run_node(provider, "RotaryEmbedding", [x, *caches], **attributes), want)


def test_a_position_beyond_the_rotary_cache(provider):
    with pytest.raises(errors.InvalidArgument, match="7 is out of range"):
        run_node(
            provider, "RotaryEmbedding", [Q[:1], random_array((7, 4)), random_array((7, 4)), [[0, 7, 1]]], opset=23
        )


@pytest.mark.parametrize(("mode", "starts"), [("linear", [3, 0]), ("circular", [4, 12])])
def test_tensor_scatter(provider, mode, starts):
    assert_like_onnxruntime(provider, "TensorScatter", [K, random_array((2, 2, 2, 8)), starts], opset=24, mode=mode)


def test_tensor_scatter_beyond_the_cache(provider):
    with pytest.raises(errors.InvalidArgument, match="out of range"):
        run_node(provider, "TensorScatter", [K, K[:, :, :2], [4, 0]], opset=24)


def test_linear_attention_continues_from_its_state(provider):
    q, k, v, decay, beta = (random_array((2, 5, width)) / 2 for width in (12, 6, 8, 2, 1))

    def run(steps, state):
        inputs = [q[:, steps], k[:, steps], v[:, steps], state, decay[:, steps], beta[:, steps]]
        return run_node(provider, "LinearAttention", inputs, opset=27, outputs=2, q_num_heads=4, kv_num_heads=2)

    first, state = run(slice(0, 3), None)
    second, state = run(slice(3, 5), state)
    assert_same([np.hstack([first, second]), state], run(slice(0, 5), None))


def test_causal_convolution_of_a_chunk_shorter_than_its_state(provider):
    x, w, state = random_array((2, 3, 2)), random_array((3, 1, 4)), random_array((2, 3, 3))
    samples = np.concatenate([state, x], axis=2)
    got = run_node(provider, "CausalConvWithState", [x, w, None, state], opset=27, outputs=2)
    assert_same(got, [*onnxruntime_node("Conv", [samples, w], group=3), samples[:, :, 2:]])
