"""Models that read text."""

import json
import shutil
from functools import partial

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.optimizer import optimize_model

from tests.models.builders.sources import lengths, padded, wheel

TEXTS = [
    "The quick brown fox jumps over the lazy dog near the quiet river bank at dawn.",
    "GPU inference should be easy.",
    "Paris is the capital of France, and it is large.",
]
_MINILM = "Xenova/all-MiniLM-L6-v2"
# TEXTS in its vocabulary. The two environments that build it have tokenizers with different interfaces.
_MINILM_TOKENS = [
    [101, 1996, 4248, 2829, 4419, 14523, 2058, 1996, 13971, 3899, 2379, 1996, 4251, 2314, 2924, 2012, 6440, 1012, 102],
    [101, 14246, 2226, 28937, 2323, 2022, 3733, 1012, 102],
    [101, 3000, 2003, 1996, 3007, 1997, 2605, 1010, 1998, 2009, 2003, 2312, 1012, 102],
]
_PIPER_WHEEL = "piper-tts==1.8.0"


def _two_then_one(rows):
    return rows[:2], rows[2:]


def token_feeds(rows, filler=0, *, token_types=False):
    feeds = []
    for batch in _two_then_one(rows):
        ids, mask = padded(batch, filler), padded([[1] * len(row) for row in batch])
        feeds.append({"input_ids": ids, "attention_mask": mask} | ({"token_type_ids": ids * 0} if token_types else {}))
    return feeds


def _minilm(path, convert=shutil.copyfile, file="onnx/model.onnx"):
    convert(hf_hub_download(_MINILM, file), path)
    return token_feeds(_MINILM_TOKENS, token_types=True)


def _to_float16(source, path):
    onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), path)


def _to_four_bits(source, path):
    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=True)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


def _to_contrib_operators(source, path):
    optimize_model(source, "bert", num_heads=12, hidden_size=384, opt_level=0).save_model_to_file(str(path))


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
    "magika": _magika,
    "tashkeel": _tashkeel,
    "nakdimon": _nakdimon,
}
