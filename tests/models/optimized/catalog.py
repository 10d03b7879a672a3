"""The originals, the forms that each is optimised into, and the operators that a form must have."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.models.catalog import OPTIMIZED, models_folder

WIDTH, HEADS = 64, 4


class Form(NamedTuple):
    """`fusions` are the transformer optimiser's FusionOptions. With a `level`, a session saves the model instead."""

    operators: str
    fusions: dict | None = None
    level: str | None = None
    is_float16: bool = False
    is_packed: bool = False
    extra_launches: int = 0  # beyond the original's, for work that the original does not do
    opt_level: int = 0  # above 0, the transformer optimiser has a session simplify the model first


def _forms(fused, extended, fusions=None, **others):
    """`fused` is what the transformer optimiser writes by default, and `extended` what a session does."""
    default = Form(fused, fusions)
    return {
        "fused": default,
        "float16": default._replace(is_float16=True),
        "simplified": default._replace(operators="", opt_level=1),
        "basic": Form("", level="ORT_ENABLE_BASIC"),
        "extended": Form(extended, level="ORT_ENABLE_EXTENDED"),
        "all": Form(extended, level="ORT_ENABLE_ALL"),
    } | others


_SEPARATE = {"use_multi_head_attention": True}
_APPROXIMATE = {"enable_gelu_approximation": True, "enable_embed_layer_norm": False, "attention_mask_format": 2}
_PACKED = "RemovePadding RestorePadding"
_IMAGES = "NhwcConv GroupNorm SkipGroupNorm"
_T5 = "RelativePositionBias SimplifiedLayerNormalization SkipSimplifiedLayerNormalization"
_PACKING = {"is_packed": True, "extra_launches": 14}

FORMS = {
    "bert": _forms(
        "EmbedLayerNormalization Attention SkipLayerNormalization BiasGelu",
        "FusedMatMul BiasGelu FusedGemm",
        separate=Form("MultiHeadAttention", _SEPARATE),
        raw_mask=Form("Attention", {"attention_mask_format": 2}),
        separate_float16=Form("MultiHeadAttention", _SEPARATE, is_float16=True),
        approximate_float16=Form("Attention FastGelu", _APPROXIMATE, is_float16=True),
        packed=Form(f"{_PACKED} PackedAttention", **_PACKING),
        packed_float16=Form(f"{_PACKED} PackedAttention", is_float16=True, **_PACKING),
        packed_separate=Form(f"{_PACKED} PackedMultiHeadAttention", _SEPARATE, **_PACKING),
    ),
    "gpt2": _forms(
        "EmbedLayerNormalization Attention SkipLayerNormalization FastGelu",
        "FusedMatMul FastGelu",
        gemm_gelu=Form("GemmFastGelu", {"enable_gemm_fast_gelu": True}),
    ),
    "t5_encoder": _forms(f"{_T5} Attention", "SimplifiedLayerNormalization"),
    "t5_decoder": _forms(f"{_T5} MultiHeadAttention", "SimplifiedLayerNormalization FusedMatMul"),
    "whisper_encoder": _forms("Attention SkipLayerNormalization BiasGelu Gelu", "BiasGelu Gelu", _SEPARATE),
    "whisper_decoder": _forms("MultiHeadAttention SkipLayerNormalization BiasGelu", "FusedMatMul BiasGelu", _SEPARATE),
    "clip": _forms("Attention SkipLayerNormalization QuickGelu", "FusedMatMul QuickGelu"),
    "unet": _forms(
        f"{_IMAGES} MultiHeadAttention SkipLayerNormalization BiasSplitGelu BiasAdd",
        "FusedMatMul QuickGelu Gelu",
        unpacked=Form("Attention MultiHeadAttention", {"enable_packed_qkv": False, "enable_packed_kv": False}),
        channels_first=Form("GroupNorm", {"group_norm_channels_last": False, "enable_nhwc_conv": False}),
    ),
    "vae": _forms(f"{_IMAGES} Attention", "FusedMatMul QuickGelu"),
}


def model_path(name: str, form: str = "original") -> Path:
    path = models_folder() / OPTIMIZED / name / f"{form}.onnx"
    if not path.exists():
        raise FileNotFoundError(f"there is no {path}; `make test-models` builds it")
    return path


def read_feeds(name: str) -> list[dict[str, np.ndarray]]:
    return [dict(np.load(model_path(name).with_name(f"inputs_{number}.npz"))) for number in (0, 1)]
