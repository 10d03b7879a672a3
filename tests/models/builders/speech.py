"""Models that speak or listen. What the listeners hear is spoken by Piper."""

import functools
import json
import shutil
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from scipy.signal import resample_poly

from tests.models.builders.sources import lengths, open_in_onnxruntime, padded, wheel

_VOICES, _VOICE, _VOICE_RATE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx", 22050
PHONEMES = ["ðə kwˈɪk bɹˈaʊn fˈɒks dʒˈʌmps ˌəʊvə ðə lˈeɪzi dˈɒɡ.", "ɡˈʊd mˈɔːnɪŋ tə jˈuː.", "həlˈəʊ wˈɜːld!"]  # noqa: RUF001


def _piper_feed(sentences):
    ids = json.loads(Path(hf_hub_download(_VOICES, f"{_VOICE}.json")).read_bytes())["phoneme_id_map"]
    rows = [[ids[symbol][0] for symbol in "_".join(f"^{sentence}$")] for sentence in sentences]
    scales = np.array([0, 1, 0], np.float32)  # no noise, so that the output is repeatable
    return {"input": padded(rows), "input_lengths": lengths(rows), "scales": scales}


@functools.cache
def spoken(sentence, rate=16000):
    audio = open_in_onnxruntime(hf_hub_download(_VOICES, _VOICE)).run(None, _piper_feed([sentence]))[0].ravel()
    return resample_poly(audio, rate, _VOICE_RATE).astype(np.float32)


def _piper(path):
    shutil.copyfile(hf_hub_download(_VOICES, _VOICE), path)
    return [_piper_feed(PHONEMES[1:]), _piper_feed(PHONEMES[:1])]


def _silero(path):
    """The fourth chunk of a stream, at each of the two sample rates: they take different branches of an If."""
    path.write_bytes(wheel("silero-vad==6.3").read("silero_vad/data/silero_vad.onnx"))
    session, feeds = open_in_onnxruntime(path), []
    loud_and_faint = np.float32([[1], [0.01]])
    for rate, batch in (16000, 1), (8000, 2):
        hop, state = rate * 32 // 1000, np.zeros((2, batch, 128), np.float32)
        for start in range(0, 4 * hop, hop):
            audio = spoken(PHONEMES[0], rate)[start : start + hop + hop // 8] * loud_and_faint[:batch]
            feed = {"input": audio, "state": state, "sr": np.array(rate, np.int64)}
            state = session.run(None, feed)[1]
        feeds.append(feed)
    return feeds


BUILDERS = {"piper": _piper, "silero": _silero}
