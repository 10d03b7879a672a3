"""A row's files: its ONNX model, its inputs and the expected outputs. They are made once and kept."""

import hashlib
import importlib.metadata
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.gpu.rows import Row
from benchmarks.processes import REPOSITORY, NotRun

_CACHE = REPOSITORY / "build" / "benchmark-models"
_EXPORTING_PACKAGES = ("torch", "transformers", "onnxscript")


@dataclass(frozen=True)
class Export:
    folder: Path

    @property
    def model(self) -> Path:
        return self.folder / "model.onnx"

    def read_feed(self) -> dict[str, NDArray[Any]]:
        return self._read("inputs.npz")

    def read_expected(self) -> dict[str, NDArray[Any]]:
        """By name, in the order of the model's outputs."""
        return self._read("expected.npz")

    def _read(self, name: str) -> dict[str, NDArray[Any]]:
        with np.load(self.folder / name) as arrays:
            return dict(arrays)


def ensure_export(row: Row, small: bool) -> Export:
    folder = _CACHE / f"{row.name}{'-small' * small}-{_fingerprint()}"
    if not folder.exists():
        _CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=_CACHE) as scratch:
            partial = Path(scratch, "export")
            partial.mkdir()
            _export(row, small, partial)
            partial.rename(folder)  # so that an export is whole or absent
    return Export(folder)


def _fingerprint() -> str:
    """Changes with anything that could change the weights or the graph."""
    try:
        versions = [importlib.metadata.version(package) for package in _EXPORTING_PACKAGES]
    except importlib.metadata.PackageNotFoundError as error:
        raise NotRun(f"building the models needs {error.name}, which is not installed") from error
    sources = [Path(__file__).with_name(name).read_text() for name in ("exports.py", "torch_models.py")]
    return hashlib.sha256(repr([versions, sources]).encode()).hexdigest()[:12]


def _export(row: Row, small: bool, folder: Path) -> None:
    import torch

    from benchmarks.gpu.torch_models import build_feed, build_module

    feed = build_feed(row, small)
    module = build_module(row, small, tuple(feed))
    tensors = tuple(map(torch.from_numpy, feed.values()))
    with torch.no_grad():
        names = {"input_names": list(feed), "output_names": list(module.outputs)}
        torch.onnx.export(module, tensors, Export(folder).model, dynamo=True, verbose=False, **names)
        # From the rounded weights and inputs, so that only a runtime's arithmetic counts as its error.
        expected = module.float()(*(tensor.float() if tensor.is_floating_point() else tensor for tensor in tensors))
    np.savez(folder / "inputs.npz", allow_pickle=False, **feed)
    np.savez(folder / "expected.npz", **dict(zip(module.outputs, expected, strict=True)))
