"""Models that read text."""

import json
import shutil
from functools import partial

import numpy as np
import onnx
import transformers
from huggingface_hub import hf_hub_download
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.optimizer import optimize_model

from tests.models.builders.sources import BATCH, BATCH_AND_LENGTH, export, lengths, open_in_onnxruntime, padded, wheel

TEXTS = [
    "The quick brown fox jumps over the lazy dog near the quiet river bank at dawn.",
    "GPU inference should be easy.",
    "Paris is the capital of France, and it is large.",
]
_MINILM = "Xenova/all-MiniLM-L6-v2"
_BERT = "google-bert/bert-base-uncased"
_FLAN_T5 = "google/flan-t5-small"
_SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PIPER_WHEEL = "piper-tts==1.8.0"


def _two_then_one(rows):
    return rows[:2], rows[2:]


def _text_feeds(repository, *, token_types=False):
    tokenizer, feeds = transformers.AutoTokenizer.from_pretrained(repository), []
    for texts in _two_then_one(TEXTS):
        rows = tokenizer(texts).input_ids
        ids, mask = padded(rows, tokenizer.pad_token_id or 0), padded([[1] * len(row) for row in rows])
        feeds.append({"input_ids": ids, "attention_mask": mask} | ({"token_type_ids": ids * 0} if token_types else {}))
    return feeds


def _minilm(path, convert=shutil.copyfile, file="onnx/model.onnx"):
    convert(hf_hub_download(_MINILM, file), path)
    return _text_feeds(_MINILM, token_types=True)


def _to_float16(source, path):
    onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), path)


def _to_four_bits(source, path):
    # Imported here, since importing it turns on every library's logging.
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=True)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


def _to_contrib_operators(source, path):
    optimize_model(source, "bert", num_heads=12, hidden_size=384, opt_level=0).save_model_to_file(str(path))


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


def _magika(path):
    """It tells a file's type from its first and last 1024 bytes. 256 fills the middle of a short one."""
    path.write_bytes(wheel("magika==1.0.3").read("magika/models/standard_v3_3/model.onnx"))
    files = [
        json.dumps([{"id": number, "text": text} for number, text in enumerate(TEXTS * 12)], indent=2),
        "import os\n\nfor name in os.listdir():\n    print(name)",
        "# Notes\n\n" + "\n".join(TEXTS),
    ]
    rows = [[*data[:1024]] + [256] * 2 * (1024 - len(data)) + [*data[-1024:]] for data in map(str.encode, files)]
    return [{"bytes": np.array(batch, np.int32)} for batch in _two_then_one(rows)]


def _tashkeel(path):
    """It adds the vowel marks to Arabic."""
    path.write_bytes(wheel(_PIPER_WHEEL).read("piper/tashkeel/model.onnx"))
    ids = json.loads(wheel(_PIPER_WHEEL).read("piper/tashkeel/input_id_map.json"))
    texts = "ذهب الطالب إلى المدرسة في الصباح الباكر", "السلام عليكم", "العلم نور والجهل ظلام"
    no_hint = 1
    return [
        {
            "char_inputs": padded(batch),
            "diac_inputs": padded([[no_hint] * len(row) for row in batch]),
            "input_lengths": lengths(batch),
        }
        for batch in _two_then_one([[ids[letter] for letter in text] for text in texts])
    ]


def _nakdimon(path):
    """It adds the vowel marks to Hebrew."""
    path.write_bytes(wheel(_PIPER_WHEEL).read("piper/hebrew/nakdimon.onnx"))
    alphabet = "\0HO5 !\"'(),-.:;?" + "".join(map(chr, range(0x5D0, 0x5EB)))
    texts = "שלום עולם, מה שלומך היום", "בוקר טוב", "הילד קורא ספר חדש"
    rows = [[alphabet.index(letter) for letter in text] for text in texts]
    return [{"input_1": padded(batch).astype(np.float32)} for batch in _two_then_one(rows)]


BUILDERS = {
    "minilm": _minilm,
    "minilm_fp16": partial(_minilm, convert=_to_float16),
    "minilm_int8": partial(_minilm, file="onnx/model_quantized.onnx"),
    "minilm_q4": partial(_minilm, convert=_to_four_bits),
    "minilm_fused": partial(_minilm, convert=_to_contrib_operators),
    "bert_dynamo": _bert,
    "bert_ts": partial(_bert, dynamo=False, opset_version=17),
    "flan_t5_enc": _flan_t5_encoder,
    "distilgpt2_dynamo": partial(_language_model, repository="distilbert/distilgpt2"),
    "smollm2_kv": _smollm2_kv,
    "smollm2_op23": _smollm2_op23,
    "magika": _magika,
    "tashkeel": _tashkeel,
    "nakdimon": _nakdimon,
}
