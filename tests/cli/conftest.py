import sys
from typing import NamedTuple

import onnx
import pytest

from onnx_gpu.cli.main import main
from tests.support import parse_model


class Finished(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Calls `onnx-gpu run` in an empty folder, on a model or on a graph's text. A traceback fails the test."""
    monkeypatch.chdir(tmp_path)

    def run(model, *arguments, provider="cpu"):
        if model is not None:
            onnx.save(parse_model(model) if isinstance(model, str) else model, "model.onnx")
        monkeypatch.setattr(sys, "argv", ["onnx-gpu", "run", "model.onnx", "--provider", provider, *arguments])
        with pytest.raises(SystemExit) as ending:
            main()
        return Finished(ending.value.code, *capsys.readouterr())

    return run
