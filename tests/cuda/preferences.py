"""Has sessions take a candidate that is not the default."""

import functools

from onnx_gpu.providers.cuda.choices import Choices
from onnx_gpu.providers.cuda.running import plan_cache


class _ForEveryNode(dict):
    def __init__(self, names):
        self._names = names

    def get(self, node, default=None):
        return self._names


def prefer(monkeypatch, *names):
    monkeypatch.setattr(plan_cache, "Choices", functools.partial(Choices, preferred=_ForEveryNode(names)))
