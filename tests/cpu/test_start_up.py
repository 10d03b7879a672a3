"""A session on the CPU imports only what its model needs."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

from benchmarks.processes import REPOSITORY
from tests.support import node_model
from tests.support import random_array as rand

SCRIPT = """
import json, sys
import numpy as np
import onnx_gpu

session = onnx_gpu.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
session.run(None, dict(np.load(sys.argv[2])))
print(json.dumps(list(sys.modules)))
"""
RARE_FAMILY = "onnx_gpu.providers.cpu.ops.ml_trees"
HEAVY = {"scipy", "cupy", "onnx_gpu.providers.cuda", "onnxruntime", "onnx.reference", "typer", "rich"}


@pytest.mark.parametrize(
    ("op_type", "inputs", "wanted"),
    [
        ("Erf", [rand((2,))], set()),
        ("LSTM", [rand((2, 1, 3)), rand((1, 8, 3)), rand((1, 8, 2))], {RARE_FAMILY}),
        ("Erf", [rand((2,), np.float64)], {"scipy"}),
    ],
    ids=["a common operator", "every family", "one that needs scipy"],
)
@pytest.mark.slow
def test_what_a_cpu_session_imports(tmp_path, op_type, inputs, wanted):
    model, feed = node_model(op_type, inputs)
    onnx.save(model, tmp_path / "model.onnx")
    np.savez(tmp_path / "feed.npz", **feed)
    command = [sys.executable, "-c", SCRIPT, tmp_path / "model.onnx", tmp_path / "feed.npz"]
    modules = json.loads(subprocess.check_output(command, cwd=REPOSITORY, timeout=120))
    assert {*HEAVY, RARE_FAMILY}.intersection(modules) == wanted
