"""Embeds three sentences with the float and the int8 MiniLM. fastembed takes CUDA by itself wherever that is listed."""

from pathlib import Path

import numpy as np
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType
from huggingface_hub import hf_hub_download

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
TEXTS = [
    "A man is playing the guitar.",
    "Someone plays a musical instrument on a stage tonight.",
    "Interest rates rose.",
]

for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
    folder = Path(hf_hub_download(REPOSITORY, name)).parent
for file in ("onnx/model.onnx", "onnx/model_quantized.onnx"):
    hf_hub_download(REPOSITORY, file)
    source = ModelSource(hf=REPOSITORY)
    TextEmbedding.add_custom_model(f"mine/{file}", PoolingType.MEAN, True, source, 384, model_file=file)
    first, related, unrelated = np.stack(
        list(TextEmbedding(f"mine/{file}", specific_model_path=str(folder), threads=1).embed(TEXTS))
    )
    print(f"{file}: related {first @ related:.3f}, unrelated {first @ unrelated:.3f}")
    assert first @ related > first @ unrelated + 0.2
