"""Speaks a sentence without noise, which is repeatable, and with the default noise."""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from piper import PiperVoice, SynthesisConfig

FILE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
RATE = 22050

model, config = (hf_hub_download("rhasspy/piper-voices", FILE + suffix) for suffix in ("", ".json"))
voice = PiperVoice.load(model, config, use_cuda="--cuda" in sys.argv)
for settings in (SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0), SynthesisConfig()):
    chunks = voice.synthesize("The quick brown fox jumps over the lazy dog.", settings)
    audio = np.concatenate([chunk.audio_float_array for chunk in chunks])
    loudness = np.sqrt(np.mean(audio**2))
    print(f"{len(audio)} samples, rms {loudness:.3f}")
    assert 2 < len(audio) / RATE < 5 and 0.05 < loudness < 0.3
