"""A decoder's ONNX graph, spelt as `torch.onnx.export` spells transformers' Llama with a dynamic cache.

Nothing in it is tidied for onnx_gpu's sake: the detours are the exporter's, and users' models have them.
"""

from pathlib import Path

import numpy as np
from onnx import TensorProto

from benchmarks.gpu.models.decoder import EMBEDDING, EPSILON, FINAL_GAIN, HEAD, POOL_FILE, Decoder, weight_name
from benchmarks.gpu.models.graph_writer import Declarations, GraphWriter

PAST, PRESENT = "past_key_values.", "present."

_FIRST, _LAST = np.iinfo(np.int64).min, np.iinfo(np.int64).max
_HEADS_FIRST = [0, 2, 1, 3]


def save_graph(decoder: Decoder, path: Path) -> None:
    graph = GraphWriter()
    for name, window in decoder.matrices.items():
        graph.add_external(name, np.float16, window.shape, POOL_FILE, window.start)
    _DecoderWriter(decoder, graph).write()

    def cache(prefix: str, length: str) -> Declarations:
        shape = "batch", decoder.cache_heads, length, decoder.head_size
        return {prefix + slot: (np.float16, shape) for slot in decoder.cache_slots}

    lengths = {"input_ids": "length", "attention_mask": "total", "position_ids": "length"}
    tokens: Declarations = {name: (np.int64, ("batch", length)) for name, length in lengths.items()}
    logits: Declarations = {"logits": (np.float16, ("batch", "length", decoder.vocabulary))}
    graph.save(path, {**tokens, **cache(PAST, "past")}, {**logits, **cache(PRESENT, "total")})


class _DecoderWriter:
    def __init__(self, decoder: Decoder, node: GraphWriter) -> None:
        self._decoder, self._node, self._gains = decoder, node, decoder.draw_gains()
        self._batch = node("Shape", f"{PAST}0.key", start=0, end=1)
        self._length = node("Shape", "position_ids", start=1, end=2)
        self._mask = self._causal_mask()
        positions = node("Cast", node("Unsqueeze", "position_ids", [2]), to=TensorProto.FLOAT)
        angles = node("Mul", positions, decoder.rotary_frequencies)
        angles = node("Concat", angles, angles, axis=-1)
        self._cos, self._sin = (
            node("Unsqueeze", node("Cast", node(op_type, angles), to=TensorProto.FLOAT16), [1])
            for op_type in ("Cos", "Sin")
        )

    def write(self) -> None:
        node = self._node
        x = node("Gather", EMBEDDING, "input_ids", axis=0)
        for layer in range(self._decoder.layers):
            x = node("Add", x, self._attention(self._norm(x, weight_name(layer, "input_layernorm")), layer))
            x = node("Add", x, self._mlp(self._norm(x, weight_name(layer, "post_attention_layernorm")), layer))
        node("MatMul", self._norm(x, FINAL_GAIN), HEAD, output="logits")

    def _past_length(self, slot: str) -> str:
        return self._node("Squeeze", self._node("Shape", PAST + slot, start=2, end=3))

    def _total_length(self, slot: str) -> str:
        return self._node("Add", self._node("Squeeze", self._length), self._past_length(slot))

    def _causal_mask(self) -> str:
        node, total = self._node, self._total_length("0.key")

        def along(indices: str, first_axes: list[int], last_axis: int) -> str:
            return node("Unsqueeze", node("Unsqueeze", indices, first_axes), [last_axis])

        items = along(node("Range", 0, node("Squeeze", self._batch), 1), [1, 2], 3)
        positions = node("Add", node("Range", 0, node("Squeeze", self._length), 1), self._past_length("0.key"))
        queries, keys = along(positions, [0, 1], 3), along(node("Range", 0, total, 1), [0, 1], 2)
        causal = node("And", True, node("LessOrEqual", keys, queries))
        both = node("Shape", node("Max", items, keys), start=0)
        pairs = node(
            "Concat", *(node("Unsqueeze", node("Expand", each, both), [-1]) for each in (items, keys)), axis=-1
        )
        unpadded = node("GatherND", node("Cast", "attention_mask", to=TensorProto.BOOL), pairs, batch_dims=0)
        shape = node("Concat", self._batch, [1], self._length, node("Reshape", total, [-1]), axis=0)
        allowed = node("Expand", node("And", causal, unpadded), shape)
        return node("Where", allowed, np.float16(0), np.finfo(np.float16).min)

    def _norm(self, x: str, gain: str) -> str:
        node = self._node
        x = node("Cast", x, to=TensorProto.FLOAT)
        mean_square = node("ReduceMean", node("Pow", x, np.float32(2)), [-1], keepdims=1)
        scale = node("Reciprocal", node("Sqrt", node("Add", mean_square, np.float32(EPSILON))))
        return node("Mul", self._gains[gain], node("Cast", node("Mul", x, scale), to=TensorProto.FLOAT16))

    def _mlp(self, x: str, layer: int) -> str:
        node = self._node
        gate = node("MatMul", x, weight_name(layer, "mlp.gate_proj"))
        gate = node("Mul", gate, node("Sigmoid", gate))
        gated = node("Mul", gate, node("MatMul", x, weight_name(layer, "mlp.up_proj")))
        return node("MatMul", gated, weight_name(layer, "mlp.down_proj"))

    def _attention(self, x: str, layer: int) -> str:
        node = self._node
        query, key, value = (self._heads(x, weight_name(layer, f"self_attn.{each}_proj")) for each in "qkv")
        query, key = self._rotated(query), self._rotated(key)
        slots = {f"{layer}.key": key, f"{layer}.value": value}
        present = {
            slot: node("Concat", PAST + slot, new, axis=-2, output=PRESENT + slot) for slot, new in slots.items()
        }
        keys, values = (self._for_every_head(cache, slot) for slot, cache in present.items())

        keys, root_of_scale = self._transposed(keys), np.float16(self._decoder.head_size**-0.25)
        scores = node("MatMul", node("Mul", query, root_of_scale), node("Mul", keys, root_of_scale))
        weights = node("Softmax", node("Add", scores, self._mask), axis=-1)
        weights = node("Where", node("IsNaN", weights), np.float16(0), weights)
        mixed = node("Transpose", node("MatMul", weights, values), perm=_HEADS_FIRST)
        mixed = node("Reshape", mixed, node("Concat", self._batch, self._length, [-1], axis=0), allowzero=1)
        return node("MatMul", mixed, weight_name(layer, "self_attn.o_proj"))

    def _heads(self, x: str, weight: str) -> str:
        node = self._node
        shape = node("Concat", self._batch, self._length, [-1], [self._decoder.head_size], axis=0)
        return node("Transpose", node("Reshape", node("MatMul", x, weight), shape, allowzero=1), perm=_HEADS_FIRST)

    def _rotated(self, x: str) -> str:
        node, half = self._node, self._decoder.head_size // 2
        straight = node("Mul", x, self._cos)
        first, second = node("Slice", x, [0], [half], [3], [1]), node("Slice", x, [half], [_LAST], [3], [1])
        return node("Add", straight, node("Mul", node("Concat", node("Neg", second), first, axis=-1), self._sin))

    def _for_every_head(self, cache: str, slot: str) -> str:
        node, decoder = self._node, self._decoder
        if decoder.cache_heads == decoder.heads:
            return cache
        last_axes = node("Reshape", self._total_length(slot), [-1]), [decoder.head_size]
        groups = [decoder.cache_heads], [decoder.heads // decoder.cache_heads]
        repeated = node(
            "Expand", node("Unsqueeze", cache, [2]), node("Concat", self._batch, *groups, *last_axes, axis=0)
        )
        return node("Reshape", repeated, node("Concat", self._batch, [decoder.heads], *last_axes, axis=0), allowzero=1)

    def _transposed(self, keys: str) -> str:
        node = self._node
        shape = node("Shape", keys, start=0)
        columns, rows = node("Slice", shape, [-1], [_LAST]), node("Slice", shape, [-2], [-1])
        leading = node("Slice", shape, [_FIRST], [-2])
        flat = node("Transpose", node("Reshape", keys, node("Concat", [-1], rows, columns, axis=0)), perm=[0, 2, 1])
        return node("Reshape", flat, node("Concat", leading, columns, rows, axis=0))
