"""The sound models that the damage tests start from, each with a feed."""

from pathlib import Path

import numpy as np
import onnx

from tests.conformance.case import read_case, required_inputs
from tests.conformance.suites import _load_case, case_names
from tests.cuda import small_models
from tests.support import node_model, parse_model, random_array

_MOST_BYTES = 100_000  # of a model and its feed, so that each case is quick
_MICROSOFT = {"domain": "com.microsoft", "opset": 1}


def own_seeds():
    folders = sorted(path.parent for path in (Path(__file__).parents[1] / "cases" / "data").glob("*/case.json"))
    seeds = {folder.name: _seed_of(read_case(folder, 0, 0)) for folder in folders}
    return _small(seeds) | indexing_seeds() | _serialized(_networks())


def onnx_seeds():
    """ONNX's node cases, for the operators that our own models lack."""
    names = [name for name in case_names() if name.startswith("node/") and "expanded" not in name]
    return _small({name: _seed_of(_load_case(name)) for name in names})


def indexing_seeds():
    """A node of each operator that takes an index, a length, a count, a zero point or a position from its inputs."""
    return _serialized(_standard_indexing() | _contrib_indexing())


def _standard_indexing():
    x, image, heads = random_array((4, 6)), random_array((1, 2, 6, 6)), random_array((2, 2, 8, 16))
    one_token, steps, state = random_array((2, 2, 1, 16)), random_array((3, 2, 4)), random_array((1, 12, 4))
    boxes, angles = np.float32([[0, 0, 3, 3], [1, 1, 4, 5]]), random_array((9, 8))
    nodes = {
        "Gather": ([x, [1, -2]], {}),
        "GatherElements": ([x, [[1, 0, 2, 3, 0, 1]]], {}),
        "GatherND": ([x, [[1, 2], [3, 0]]], {}),
        "ScatterElements": ([x, [[1, 0, 2, 3, 0, 1]], x[:1]], {"reduction": "add"}),
        "ScatterND": ([x, [[1], [3]], x[:2]], {}),
        "TensorScatter": ([heads, one_token, [3, 5]], {}),
        "Slice": ([x, [1, 5], [3, 0], [0, 1], [1, -2]], {}),
        "Pad": ([x, [1, 2, 0, -1]], {"mode": "reflect"}),
        "CenterCropPad": ([x, [6, 3]], {}),
        "Tile": ([x, [2, 1]], {}),
        "Expand": ([x[:, :1], [2, 4, 3]], {}),
        "Reshape": ([x, [3, -1]], {}),
        "Split": ([x, [1, 3]], {"outputs": 2}),
        "TopK": ([x, [2]], {"outputs": 2}),
        "OneHot": ([[1, 3], 5, np.float32([0, 1])], {}),
        "Trilu": ([x, 1], {}),
        "CumSum": ([x, 1], {}),
        "Range": ([1, 9, 2], {}),
        "Compress": ([x, [True, False, True]], {"axis": 0}),
        "ReverseSequence": ([x, [1, 4, 2, 3, 4, 1]], {}),
        "Resize": ([image, None, None, [1, 2, 4, 9]], {"mode": "linear"}),
        "MaxUnpool": ([image[:, :, :1, :2], [[[[0, 2]], [[9, 15]]]]], {"kernel_shape": [2, 2], "strides": [2, 2]}),
        "Col2Im": ([random_array((1, 4, 9)), [4, 4], [2, 2]], {}),
        "RoiAlign": ([image, boxes, [0, 0]], {"output_height": 2, "output_width": 2}),
        "MaxRoiPool": ([image, np.float32([[0, 0, 0, 3, 3]])], {"pooled_shape": [2, 2]}),
        "GridSample": ([image, random_array((1, 3, 3, 2))], {"padding_mode": "reflection"}),
        "DeformConv": ([image, random_array((2, 2, 2, 2)), random_array((1, 8, 5, 5))], {}),
        "NonMaxSuppression": ([boxes[None], random_array((1, 1, 2)), [2], np.float32([0.5])], {}),
        "NegativeLogLikelihoodLoss": ([x, [1, 0, 5, 2], x[0]], {}),
        "GRU": ([steps, state, state, None, np.int32([3, 1])], {"hidden_size": 4, "outputs": 2}),
        "DFT": ([x[..., None], 8], {}),
        "STFT": ([x[..., None], 2, None, 4], {}),
        "MatMulInteger": ([np.uint8(x > 0), np.uint8(x.T > 0), np.uint8(3), np.uint8([1, 2, 3, 4])], {}),
        "DequantizeLinear": ([np.int8(x), x[:, :2], np.int8(x[:, :2])], {"block_size": 3}),
        "RotaryEmbedding": ([one_token, angles, angles, [[3], [8]]], {}),
        "Attention": ([one_token, heads, heads, None, None, None, [3, 8]], {"is_causal": 1}),
    }
    seeds = {name: node_model(name, inputs, opset=24, **details) for name, (inputs, details) in nodes.items()}
    prompt = [each.astype(np.float16) for each in (random_array((2, 2, 20, 16)), *[random_array((2, 2, 40, 16))] * 2)]
    seeds["Attention of a prompt"] = node_model("Attention", [*prompt, None, None, None, [25, 40]], opset=24)
    return seeds


def _contrib_indexing():
    tokens, table, angles = random_array((2, 3, 16)), random_array((9, 16)), random_array((9, 8))
    token, cache, gain = tokens[:, :1], random_array((2, 1, 8, 16)), table[0]
    packed, ids = np.uint8(np.arange(64).reshape(4, 2, 8)), np.int32([[1, 8, 0], [2, 2, 5]])
    nodes = {
        "GroupQueryAttention": (
            [token, token, token, cache, cache, np.int32([3, 6]), np.int32(7), angles, angles],
            {"num_heads": 1, "kv_num_heads": 1, "do_rotary": 1, "outputs": 3},
        ),
        "MultiHeadAttention": ([tokens, tokens, tokens, None, np.int32([3, 1])], {"num_heads": 2}),
        "Attention": ([tokens, random_array((16, 48)), random_array((48,)), np.int32([3, 2])], {"num_heads": 2}),
        "RotaryEmbedding": ([tokens, [2], angles, angles], {}),
        "EmbedLayerNormalization": ([ids, ids, table, table, table, gain, gain, None, ids], {"outputs": 2}),
        "MatMulNBits": (
            [random_array((1, 32)), packed, random_array((8,)), np.uint8([1, 2, 3, 4]), np.int32([0, 1] * 16)],
            {"K": 32, "N": 4, "block_size": 16},
        ),
        "GatherBlockQuantized": ([packed.reshape(4, 16), [3, 1], random_array((4, 2))], {"block_size": 16}),
    }
    seeds = {f"contrib {name}": node_model(name, each, **more, **_MICROSOFT) for name, (each, more) in nodes.items()}
    inputs, details = nodes["MatMulNBits"]
    seeds["packed matrix-vector"] = node_model("MatMulNBits", inputs[:4], constant=(1, 2, 3), **details, **_MICROSOFT)
    return seeds


def _networks():
    past = random_array((1, small_models.HEADS // 2, 3, small_models.WIDTH // small_models.HEADS))
    step = {"ids": np.int64([[7]]), "mask": np.ones((1, 4), np.int64), "past_k": past, "past_v": past}
    functions = parse_model(
        """g (float[2] x) => (y) { y = local.Outer <slope = 0.5> (x) }
        <domain: "local", opset_import: ["" : 21, "local" : 1]>
        Outer <slope> (a) => (b) { c = local.Inner <leak: float = @slope> (a)  b = local.Inner (c) }
        <domain: "local", opset_import: ["" : 21]>
        Inner <leak: float = 0.25> (a) => (b) { b = LeakyRelu <alpha: float = @leak> (a) }"""
    )
    functions.opset_import.add(domain="local", version=1)
    return {
        "encoder": (small_models.encoder(), small_models.encoder_feed(2, 5)),
        "decoder": (small_models.decoder(), step),
        "residual network": (small_models.residual_network(), small_models.image_feed(1)),
        "functions": (functions, {"x": np.float32([8, -8])}),
    }


def _seed_of(case):
    names = [value.name for value in required_inputs(onnx.ModelProto.FromString(case.model))]
    return case.model, dict(zip(names, case.data_sets[0][0], strict=True))


def _serialized(seeds):
    return {name: (model.SerializeToString(), feed) for name, (model, feed) in seeds.items()}


def _small(seeds):
    return {
        name: (content, feed)
        for name, (content, feed) in seeds.items()
        if len(content) + sum(getattr(value, "nbytes", 0) for value in feed.values()) <= _MOST_BYTES
    }
