import sys
from typing import NamedTuple

import onnx
import pytest

from onnx_gpu.cli.main import main
from onnx_gpu.providers.cuda.provider import CudaProvider
from tests.support import parse_model


class Finished(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Calls `onnx-gpu` in an empty folder, where `model`, or a graph's text, is model.onnx. It may not raise."""
    monkeypatch.chdir(tmp_path)

    def command(*arguments, model=None):
        if model is not None:
            onnx.save(parse_model(model) if isinstance(model, str) else model, "model.onnx")
        monkeypatch.setattr(sys, "argv", ["onnx-gpu", *arguments])
        with pytest.raises(SystemExit) as ending:
            main()
        return Finished(ending.value.code, *capsys.readouterr())

    return command


@pytest.fixture
def run(command):
    def run(model, *arguments, provider="cpu"):
        return command("run", "model.onnx", "--provider", provider, *arguments, model=model)

    return run


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(CudaProvider, "why_unavailable", lambda: "it is unplugged")
