"""Embeds two sentences with Optimum, without and with I/O binding, which passes raw pointers into torch's tensors."""

import sys
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from optimum.onnxruntime import ORTModelForFeatureExtraction
from transformers import AutoTokenizer

TEXTS = ["A man is playing the guitar.", "Someone plays a musical instrument on a stage tonight."]

for name in ("onnx/model.onnx", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "config.json"):
    folder = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", name)).parent
provider = "CUDAExecutionProvider" if "--cuda" in sys.argv else "CPUExecutionProvider"
# torch cannot use an emulated GPU, so there Optimum is given arrays and binds nothing.
has_tensors = "--cuda" not in sys.argv or torch.cuda.is_available()
for binds in (False, True) if has_tensors else (False,):
    model = ORTModelForFeatureExtraction.from_pretrained(
        folder, subfolder="onnx", file_name="model.onnx", provider=provider, use_io_binding=binds
    )
    batch = AutoTokenizer.from_pretrained(folder)(TEXTS, padding=True, return_tensors="pt" if has_tensors else "np")
    mask = np.asarray(batch["attention_mask"])
    states = torch.as_tensor(model(**(batch.to(model.device) if has_tensors else batch)).last_hidden_state).cpu()
    first, second = (states.numpy() * mask[..., None]).sum(1)
    similarity = first @ second / np.linalg.norm(first) / np.linalg.norm(second)
    print(f"binding {binds}: similarity {similarity:.3f}")
    assert abs(similarity - 0.487) < 0.005
