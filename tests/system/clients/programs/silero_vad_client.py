"""Finds a sentence between two seconds of silence, with each of the three models in Silero's wheel.

`speech16k.npy` was spoken by Piper's voice en_US-ljspeech-medium, which is trained on the public LJ Speech data set.
"""

from pathlib import Path

import numpy as np
import torch
from silero_vad import get_speech_timestamps, load_silero_vad
from silero_vad.sequence_vad import get_speech_timestamps_sequence

RATE = 16000

silence = np.zeros(RATE, np.float32)
audio = np.concatenate([silence, np.load(Path(__file__).with_name("speech16k.npy")), silence])
streaming = (load_silero_vad(onnx=True, opset_version=opset) for opset in (16, 15))
found = [get_speech_timestamps(torch.from_numpy(audio), model) for model in streaming]
found.append(get_speech_timestamps_sequence(audio, load_silero_vad(sequence=True)))
print(found)
for (speech,) in found:
    assert abs(speech["start"] - RATE) < 3000 and abs(len(audio) - RATE - speech["end"]) < 5000
