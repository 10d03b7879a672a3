"""Models that PyTorch exports. Only these builders need torch and transformers."""

import subprocess
import sys
import tempfile
from functools import partial

import huggingface_hub
import numpy as np
import torch
import transformers

from tests.models.builders.sources import open_in_onnxruntime
from tests.models.builders.speech import PHONEMES, spoken
from tests.models.builders.text import TEXTS, token_feeds
from tests.models.builders.vision import photos

_BERT = "google-bert/bert-base-uncased"
_FLAN_T5 = "google/flan-t5-small"
_SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_WHISPER = "openai/whisper-tiny"
BATCH = {0: "batch"}
BATCH_AND_LENGTH = {0: "batch", 1: "seq"}


def export(path, model, call, example, input_axes, output_axes, *, dynamo=True, **options):
    """Export `call`, which runs `model` on a dict of tensors. The axes are the dynamic ones: a list, and by name."""

    class Wrapper(torch.nn.Module):
        def forward(self, *tensors):
            return call(dict(zip(example, tensors, strict=True)))

    wrapper = Wrapper()
    wrapper.model = model
    if dynamo:
        options["dynamic_shapes"] = (tuple(input_axes),)
    else:
        options["dynamic_axes"] = dict(zip(example, input_axes, strict=True)) | output_axes
    tensors = tuple(map(torch.tensor, example.values()))
    names = {"input_names": list(example), "output_names": list(output_axes)}
    with torch.no_grad():
        torch.onnx.export(wrapper.eval(), tensors, path, dynamo=dynamo, verbose=False, **names, **options)


def _text_feeds(repository, *, token_types=False):
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    return token_feeds(tokenizer(TEXTS).input_ids, tokenizer.pad_token_id or 0, token_types=token_types)


def _bert(path, **options):
    model, feeds = transformers.AutoModel.from_pretrained(_BERT), _text_feeds(_BERT, token_types=True)
    feeds[1]["token_type_ids"][:, 8:] = 1
    outputs = {"last_hidden_state": BATCH_AND_LENGTH, "pooler_output": BATCH}
    export(path, model, lambda x: model(**x).to_tuple()[:2], feeds[0], [BATCH_AND_LENGTH] * 3, outputs, **options)
    return feeds


def _flan_t5_encoder(path):
    """Its feed-forward layers give values that float16 cannot hold."""
    model, feeds = transformers.T5EncoderModel.from_pretrained(_FLAN_T5, dtype="float32"), _text_feeds(_FLAN_T5)
    axes = BATCH_AND_LENGTH
    export(path, model, lambda x: model(**x).last_hidden_state, feeds[0], [axes] * 2, {"last_hidden_state": axes})
    return feeds


def _language_model(path, repository, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(repository, dtype="float32")
    feeds, axes = _text_feeds(repository), BATCH_AND_LENGTH
    export(path, model, lambda x: model(**x, use_cache=False).logits, feeds[0], [axes] * 2, {"logits": axes}, **options)
    return feeds


def _smollm2_op23(path):
    pair, single = _language_model(path, _SMOLLM2, opset_version=23)
    return [{name: rows[1:] for name, rows in pair.items()}, single]  # onnxruntime runs this one at batch 1 only


def _smollm2_kv(path):
    """The feeds are a prefill with an empty cache, and the decoding step that follows it."""
    model = transformers.AutoModelForCausalLM.from_pretrained(_SMOLLM2, dtype="float32")
    layers = range(model.config.num_hidden_layers)
    slots = [f"{layer}.{kind}" for layer in layers for kind in ("key", "value")]

    def call(x):
        past = transformers.DynamicCache()
        for layer in layers:
            past.update(x.pop(f"past_key_values.{layer}.key"), x.pop(f"past_key_values.{layer}.value"), layer)
        logits = model(**x, past_key_values=past, use_cache=True).logits
        return logits, *(tensor for layer in past.layers for tensor in (layer.keys, layer.values))

    def feed(ids, mask, past):
        inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": mask.cumsum(1)[:, -ids.shape[1] :] - 1}
        return inputs | {f"past_key_values.{slot}": tensor for slot, tensor in zip(slots, past, strict=True)}

    def cache(length):
        return [np.ones((2, model.config.num_key_value_heads, length, model.config.head_dim), np.float32)] * len(slots)

    example = feed(np.ones((2, 3), np.int64), np.ones((2, 8), np.int64), cache(5))
    axes = [BATCH_AND_LENGTH, {0: "batch", 1: "total"}, BATCH_AND_LENGTH] + [{0: "batch", 2: "past"}] * len(slots)
    export(path, model, call, example, axes, {name: {} for name in ["logits", *(f"present.{slot}" for slot in slots)]})
    ids, mask = _text_feeds(_SMOLLM2)[0].values()
    prefill = feed(ids, mask, cache(0))
    logits, *present = open_in_onnxruntime(path).run(None, prefill)
    tokens = logits[[0, 1], mask.sum(1) - 1].argmax(-1)[:, None]
    return [prefill, feed(tokens, np.hstack([mask, np.ones_like(tokens)]), present)]


def _smollm2_int4(path):
    """As onnxruntime-genai's model builder writes it for a CPU. The feeds are a prompt, and the step after it."""
    with tempfile.TemporaryDirectory() as cache:
        source = huggingface_hub.snapshot_download(_SMOLLM2, allow_patterns=["*.json", "model.safetensors"])
        places = ["--input", source, "--output", path.parent, "--cache_dir", cache]
        options = ["--precision", "int4", "--execution_provider", "cpu", "--extra_options", "hf_token=false"]
        subprocess.run([sys.executable, "-m", "onnxruntime_genai.models.builder", *places, *options], check=True)
    session, config = open_in_onnxruntime(path), transformers.AutoConfig.from_pretrained(_SMOLLM2)
    slots = [each.name for each in session.get_inputs() if each.name.startswith("past_key_values.")]

    def feed(ids, past):
        mask = np.ones((1, past[0].shape[2] + ids.shape[1]), np.int64)
        return {"input_ids": ids, "attention_mask": mask, **dict(zip(slots, past, strict=True))}

    empty = np.zeros((1, config.num_key_value_heads, 0, config.head_dim), np.float32)
    prompt = feed(_text_feeds(_SMOLLM2)[1]["input_ids"], [empty] * len(slots))
    logits, *present = session.run(["logits", *(slot.replace("past_key_values", "present") for slot in slots)], prompt)
    return [prompt, feed(logits[:, -1:].argmax(-1), present)]


def _whisper_encoder(path):
    model = transformers.WhisperModel.from_pretrained(_WHISPER).encoder
    extract = transformers.WhisperFeatureExtractor.from_pretrained(_WHISPER)
    feeds = [
        {"input_features": extract(list(map(spoken, batch)), sampling_rate=16000, return_tensors="np").input_features}
        for batch in (PHONEMES[:2], PHONEMES[2:])
    ]
    export(path, model, lambda x: model(**x).last_hidden_state, feeds[0], [BATCH], {"last_hidden_state": BATCH})
    return feeds


def _image_classifier(path, repository):
    model = transformers.AutoModelForImageClassification.from_pretrained(repository)
    feeds = [{"pixel_values": photos(2)}, {"pixel_values": photos(1, seed=1)}]
    export(path, model, lambda x: model(**x).logits, feeds[0], [BATCH], {"logits": BATCH})
    return feeds


BUILDERS = {
    "bert_dynamo": _bert,
    "bert_ts": partial(_bert, dynamo=False, opset_version=17),
    "flan_t5_enc": _flan_t5_encoder,
    "distilgpt2_dynamo": partial(_language_model, repository="distilbert/distilgpt2"),
    "smollm2_kv": _smollm2_kv,
    "smollm2_int4": _smollm2_int4,
    "smollm2_op23": _smollm2_op23,
    "vit_dynamo": partial(_image_classifier, repository="google/vit-base-patch16-224"),
    "resnet50_dynamo": partial(_image_classifier, repository="microsoft/resnet-50"),
    "whisper_enc_dynamo": _whisper_encoder,
}
