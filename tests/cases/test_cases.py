"""Each folder of data/ has ONNX's test layout, and a case.json that says what it is about and how close is close."""

import json
from pathlib import Path

import pytest

import onnx_gpu
from onnx_gpu.errors import FallbackWarning
from tests.conformance.case import read_case
from tests.support import CUDA, on_both_providers, open_session

_FOLDERS = sorted(path.parent for path in (Path(__file__).parent / "data").glob("*/case.json"))


@on_both_providers
@pytest.mark.parametrize("optimize", [True, False], ids=["passes_on", "passes_off"])
@pytest.mark.parametrize("folder", _FOLDERS, ids=lambda folder: folder.name)
def test_case(folder, optimize, provider):
    details = json.loads((folder / "case.json").read_text())
    case = read_case(folder, details["rtol"], details["atol"])
    if provider == CUDA and _has_strings(case):
        with pytest.warns(FallbackWarning, match="run on the CPU"):
            session = _session_with_fallback(case.model, optimize)
    else:
        session = open_session(case.model, provider, optimize=optimize)
    case.check(session)


def _has_strings(case):
    inputs, outputs = case.data_sets[0]
    return any(getattr(value, "dtype", None) == "O" for value in (*inputs, *outputs))


def _session_with_fallback(model, optimize):
    options = onnx_gpu.SessionOptions()
    if not optimize:
        options.graph_optimization_level = onnx_gpu.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnx_gpu.InferenceSession(model, options, [(CUDA, {"use_tf32": 0})])
