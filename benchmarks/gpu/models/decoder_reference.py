"""A decoder in float32 numpy. It takes all the steps' tokens at once, so it reads each weight once."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import scipy.special
from numpy.typing import NDArray

from benchmarks.gpu.models.decoder import EMBEDDING, EPSILON, FINAL_GAIN, HEAD, Decoder, weight_name

_Array: TypeAlias = NDArray[Any]


def compute_logits(decoder: Decoder, pool: _Array, tokens: _Array, past: Mapping[str, _Array]) -> _Array:
    """Batch by tokens by vocabulary. `past` is the cache before the first token, by slot."""
    pool = pool.astype(np.float32)
    weights = {name: window.of(pool) for name, window in decoder.matrices.items()} | decoder.draw_gains()
    x = weights[EMBEDDING][tokens.reshape(-1)]
    for layer in range(decoder.layers):

        def project(x: _Array, part: str, layer: int = layer) -> Any:
            return x @ weights[weight_name(layer, part)]

        normed = _norm(x, weights[weight_name(layer, "input_layernorm")])
        query, key, value = (
            project(normed, f"self_attn.{each}_proj").reshape(*tokens.shape, -1, decoder.head_size).swapaxes(1, 2)
            for each in "qkv"
        )
        mixed = _attend(decoder, query, key, value, past[f"{layer}.key"], past[f"{layer}.value"])
        x = x + project(mixed.swapaxes(1, 2).reshape(x.shape), "self_attn.o_proj")
        normed = _norm(x, weights[weight_name(layer, "post_attention_layernorm")])
        gate = project(normed, "mlp.gate_proj")
        x = x + project(gate / (1 + np.exp(-gate)) * project(normed, "mlp.up_proj"), "mlp.down_proj")
    return np.asarray(_norm(x, weights[FINAL_GAIN]) @ weights[HEAD]).reshape(*tokens.shape, -1)


def _norm(x: _Array, gain: _Array) -> Any:
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + EPSILON) * gain


def _attend(decoder: Decoder, query: _Array, key: _Array, value: _Array, past_key: _Array, past_value: _Array) -> Any:
    batch, _, length, size = query.shape
    positions = past_key.shape[2] + np.arange(length)
    angles = positions[:, None].astype(np.float32) * decoder.rotary_frequencies
    keys = np.concatenate([past_key, _rotated(key, angles)], axis=2)[:, :, None]
    values = np.concatenate([past_value, value], axis=2)[:, :, None]
    grouped = _rotated(query, angles).reshape(batch, decoder.cache_heads, -1, length, size)
    scores = grouped * size**-0.5 @ keys.swapaxes(-1, -2)
    scores += np.where(np.arange(keys.shape[3]) <= positions[:, None], 0, -np.inf).astype(np.float32)
    return (scipy.special.softmax(scores, axis=-1) @ values).reshape(query.shape)


def _rotated(x: _Array, angles: _Array) -> _Array:
    first, second = np.split(x, 2, axis=-1)
    cos, sin = np.cos(angles), np.sin(angles)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
