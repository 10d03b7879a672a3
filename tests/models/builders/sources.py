"""Where models come from: PyTorch's exporters, and the wheels of the programs that ship them."""

import functools
import io
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch

BATCH = {0: "batch"}
BATCH_AND_LENGTH = {0: "batch", 1: "seq"}


def export(path, model, call, example, input_axes, output_axes, *, dynamo=True, **options):
    """Export `call`, which runs `model` on a dict of tensors. The axes are the dynamic ones: a list, and by name."""

    class Wrapper(torch.nn.Module):
        def forward(self, *tensors):
            return call(dict(zip(example, tensors, strict=True)))

    wrapper = Wrapper()
    wrapper.model = model
    if dynamo:
        options["dynamic_shapes"] = (tuple(input_axes),)
    else:
        options["dynamic_axes"] = dict(zip(example, input_axes, strict=True)) | output_axes
    tensors = tuple(map(torch.tensor, example.values()))
    names = {"input_names": list(example), "output_names": list(output_axes)}
    with torch.no_grad():
        torch.onnx.export(wrapper.eval(), tensors, path, dynamo=dynamo, verbose=False, **names, **options)


@functools.cache
def wheel(requirement):
    """Downloaded and read, but never installed."""
    with tempfile.TemporaryDirectory() as folder:
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
        subprocess.run([*download, "--dest", folder, requirement], check=True)
        return zipfile.ZipFile(io.BytesIO(next(Path(folder).glob("*.whl")).read_bytes()))


def open_in_onnxruntime(path):
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def padded(rows, filler=0):
    width = max(map(len, rows))
    return np.array([[*row] + [filler] * (width - len(row)) for row in rows], np.int64)


def lengths(rows):
    return np.array([len(row) for row in rows], np.int64)
