"""Exports the originals, with random weights. Each exporter returns two feeds of different shapes."""

from functools import partial

import numpy as np
import torch
import transformers

from tests.models.builders.exported import BATCH, BATCH_AND_LENGTH, export
from tests.models.optimized.catalog import HEADS, WIDTH

_LAYERS, _WORDS = 2, 96
_EAGER = {"attn_implementation": "eager"}
_IMAGE = {0: "batch", 2: "height", 3: "width"}
_export = partial(export, dynamo=False, opset_version=17)


def _randomized(model):
    """A new model's biases are 0, its scales are 1 and its attention is nearly uniform, which would hide mistakes."""
    torch.manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            spread = 0.2 if weight.ndim == 1 else 1.0 if "attention_bias" in name else weight[0].numel() ** -0.5
            weight.normal_(float(weight.ndim == 1 and name.endswith("weight")), spread)
    return model.eval()


def _normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def _ids(batch, length):
    return np.random.default_rng([batch, length]).integers(1, _WORDS, (batch, length))


def _mask(lengths):
    return (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)


def _texts():
    return [{"input_ids": _ids(*mask.shape), "attention_mask": mask} for mask in map(_mask, ([21, 7, 12], [4, 9]))]


def _bert(path):
    config = transformers.BertConfig(_WORDS, WIDTH, _LAYERS, HEADS, 2 * WIDTH, **_EAGER)
    model = _randomized(transformers.BertModel(config))
    feeds = [feed | {"token_type_ids": feed["input_ids"] % 2} for feed in _texts()]
    outputs = {"last_hidden_state": BATCH_AND_LENGTH, "pooler_output": BATCH}
    _export(path, model, lambda x: model(**x).to_tuple()[:2], feeds[0], [BATCH_AND_LENGTH] * 3, outputs)
    return feeds


def _gpt2(path):
    """A layer's keys and values are one tensor, as in onnxruntime's own export."""
    config = transformers.GPT2Config(_WORDS, 64, WIDTH, _LAYERS, HEADS, **_EAGER)
    model = _randomized(transformers.GPT2LMHeadModel(config))

    def call(x):
        past = [x.pop(f"past_{layer}") for layer in range(_LAYERS)]
        result = model(**x, past_key_values=tuple(past))
        return result.logits, *(torch.cat((k.unsqueeze(0), v.unsqueeze(0))) for k, v in result.past_key_values)

    def feed(lengths, new):
        mask = _mask(lengths)[:, ::-1].copy()
        batch, past = len(mask), mask.shape[1] - new
        cache = {
            f"past_{layer}": _normal(2, batch, HEADS, past, WIDTH // HEADS, seed=layer) for layer in range(_LAYERS)
        }
        positions = mask.cumsum(1)[:, past:] - 1
        return {"input_ids": _ids(batch, new), "position_ids": positions, "attention_mask": mask} | cache

    feeds = [feed([17, 14, 13], 12), feed([6, 9], 1)]
    axes = [BATCH_AND_LENGTH] * 2 + [{0: "batch", 1: "total"}] + [{1: "batch", 3: "past"}] * _LAYERS
    presents = {f"present_{layer}": {1: "batch", 3: "total"} for layer in range(_LAYERS)}
    _export(path, model, call, feeds[0], axes, {"logits": BATCH_AND_LENGTH} | presents)
    return feeds


def _t5():
    config = transformers.T5Config(_WORDS, WIDTH, WIDTH // HEADS, 2 * WIDTH, _LAYERS, num_heads=HEADS)
    return _randomized(transformers.T5ForConditionalGeneration(config))


def _t5_encoder(path):
    model, feeds, axes = _t5().encoder, _texts(), BATCH_AND_LENGTH
    _export(path, model, lambda x: model(**x).last_hidden_state, feeds[0], [axes] * 2, {"hidden_states": axes})
    return feeds


def _decoding_step(path, model, step, feeds, axes):
    """`step` takes the inputs and the cache. The fusions find the cache by these names."""
    slots = [
        [f"{part}_{kind}_{layer}" for kind in ("self", "cross") for part in ("key", "value")]
        for layer in range(_LAYERS)
    ]

    def call(x):
        result = step(x, tuple(tuple(x.pop(f"past_{slot}") for slot in layer) for layer in slots))
        return result[0], *(tensor for layer in result.past_key_values for tensor in layer[:2])

    def with_cache(feed, past, encoded):
        shapes = {
            slot: (len(feed["input_ids"]), HEADS, past if "self" in slot else encoded, WIDTH // HEADS)
            for layer in slots
            for slot in layer
        }
        return feed | {f"past_{slot}": _normal(*shape, seed=seed) for seed, (slot, shape) in enumerate(shapes.items())}

    feeds = [with_cache(*each) for each in feeds]
    axes = axes + [{0: "batch", 2: "past" if "self" in slot else "encoded"} for layer in slots for slot in layer]
    presents = {f"present_{slot}": {0: "batch", 2: "total"} for layer in slots for slot in layer[:2]}
    _export(path, model, call, feeds[0], axes, {"hidden_states": BATCH} | presents)
    return feeds


def _t5_decoder(path):
    model = _t5().decoder

    def step(x, past):
        # Only its shape is read, since the cache has the encoder's keys and values.
        encoded = x["encoder_attention_mask"].unsqueeze(2)
        return model(**x, encoder_hidden_states=encoded, past_key_values=past, use_cache=True)

    feeds = [
        ({"input_ids": _ids(len(lengths), 1), "encoder_attention_mask": _mask(lengths)}, past, max(lengths))
        for lengths, past in (([11, 7, 3], 40), ([4, 9], 2))
    ]
    return _decoding_step(path, model, step, feeds, [BATCH, {0: "batch", 1: "encoded"}])


def _whisper():
    sizes = {"layers": _LAYERS, "attention_heads": HEADS, "ffn_dim": 2 * WIDTH}
    sizes = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.WhisperConfig(
        _WORDS, 16, d_model=WIDTH, max_source_positions=24, pad_token_id=0, **sizes, **_EAGER
    )
    return _randomized(transformers.WhisperModel(config))


def _whisper_encoder(path):
    model, feeds = _whisper().encoder, [{"input_features": _normal(batch, 16, 48)} for batch in (2, 1)]
    _export(path, model, lambda x: model(**x).last_hidden_state, feeds[0], [BATCH], {"hidden_states": BATCH})
    return feeds


def _whisper_decoder(path):
    model = _whisper().decoder

    def step(x, past):
        return model(
            **x, encoder_hidden_states=past[0][2].transpose(1, 2).flatten(2), past_key_values=past, use_cache=True
        )

    feeds = [({"input_ids": _ids(batch, 1)}, past, 24) for batch, past in ((3, 5), (2, 9))]
    return _decoding_step(path, model, step, feeds, [BATCH])


def _clip(path):
    config = transformers.CLIPTextConfig(_WORDS, WIDTH, 2 * WIDTH, WIDTH, _LAYERS, HEADS, **_EAGER)
    model = _randomized(transformers.CLIPTextModel(config))
    feeds = [{"input_ids": _ids(*shape).astype(np.int32)} for shape in ((2, 21), (3, 9))]
    _export(
        path,
        model,
        lambda x: model(**x).last_hidden_state,
        feeds[0],
        [BATCH_AND_LENGTH],
        {"hidden_states": BATCH_AND_LENGTH},
    )
    return feeds


def _unet(path):
    from diffusers import UNet2DConditionModel  # here, since only one of the releases has it

    model = UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        block_out_channels=(WIDTH, WIDTH),
        layers_per_block=1,
        norm_num_groups=8,
        cross_attention_dim=32,
        attention_head_dim=HEADS,  # their number, in spite of the name
    )
    _randomized(model).set_default_attn_processor()
    feeds = [
        {
            "sample": _normal(batch, 4, *image),
            "timestep": np.array([step], np.float32),
            "encoder_hidden_states": _normal(batch, 11, 32),
        }
        for batch, image, step in ((2, (8, 6), 30), (1, (4, 8), 7))
    ]
    _export(path, model, lambda x: model(**x).sample, feeds[0], [_IMAGE, {}, BATCH], {"noise": _IMAGE})
    return feeds


def _vae(path):
    from diffusers import AutoencoderKL

    model = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=(32, WIDTH),
        norm_num_groups=8,
    )
    _randomized(model).set_default_attn_processor()
    # The optimiser writes zeros in place of these biases, so with any others its model is not the original.
    attention = model.decoder.mid_block.attentions[0]
    for projection in (attention.to_q, attention.to_k, attention.to_v):
        projection.bias.data.zero_()
    feeds = [{"latent": _normal(*shape)} for shape in ((2, 4, 4, 6), (1, 4, 5, 3))]
    _export(
        path,
        model,
        lambda x: model.decode(x["latent"]).sample,
        feeds[0],
        [_IMAGE],
        {"image": {0: "batch", 2: "rows", 3: "columns"}},
    )
    return feeds


EXPORTERS = {
    "bert": _bert,
    "gpt2": _gpt2,
    "t5_encoder": _t5_encoder,
    "t5_decoder": _t5_decoder,
    "whisper_encoder": _whisper_encoder,
    "whisper_decoder": _whisper_decoder,
    "clip": _clip,
    "unet": _unet,
    "vae": _vae,
}
