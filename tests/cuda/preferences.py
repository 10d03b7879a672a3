"""Has sessions take a candidate that is not the default."""

import dataclasses

from onnx_gpu.providers.cuda.choices import Choices


class _ForEveryNode(dict):
    def __init__(self, names):
        self._names = names

    def get(self, node, default=None):
        return self._names


def prefer(monkeypatch, *names):
    of = Choices.of
    monkeypatch.setattr(Choices, "of", lambda options: dataclasses.replace(of(options), preferred=_ForEveryNode(names)))
