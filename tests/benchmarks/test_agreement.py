"""The step that holds a model to onnxruntime's outputs and to one graph launch."""

import functools

import numpy as np
import onnx
import pytest

from benchmarks.gpu import agreement
from benchmarks.gpu.exports import Export, Script
from benchmarks.gpu.job import Job
from benchmarks.gpu.rows import AGREEMENT_ROWS
from tests.support import parse_model, random_array

pytestmark = pytest.mark.cuda

PRODUCT = "g (float[8, 64] x) => (float[8, 64] y) { y = MatMul(x, w) }"


def check(folder, text=PRODUCT, **constants):
    pytest.importorskip("onnxruntime")
    export = Export(folder)
    onnx.save(parse_model(text, **(constants or {"w": random_array((64, 64))})), export.model)
    export.write_call(0, {"x": random_array((8, 64))}, {})
    export.write_script(Script(["y"]))
    return agreement.check_agreement(Job(AGREEMENT_ROWS["bert-fp32-b2"], export, small=True, emulate=False))


def open_with(monkeypatch, **options):
    monkeypatch.setattr(agreement, "open_session", functools.partial(agreement.open_session, **options))


def test_a_replayed_model_agrees(tmp_path):
    outcome = check(tmp_path)
    assert outcome["status"] == "agrees" and "one graph launch" in outcome["detail"]


def test_direct_launches_fail_it(tmp_path, monkeypatch):
    open_with(monkeypatch, enable_cuda_graph=0)
    outcome = check(tmp_path)
    assert outcome["status"] == "failed" and "graph launches: 0" in outcome["detail"]


def test_two_graphs_fail_it(tmp_path):
    text = """g (float[8, 64] x) => (float[N, 64] y) {
        peaks = ReduceMax <keepdims = 0> (x, axes)
        chosen = Greater (peaks, least)
        rows = Compress <axis = 0> (x, chosen)
        y = Neg (rows)
    }"""
    outcome = check(tmp_path, text, axes=[1], least=np.float32(2.2))
    assert outcome["status"] == "failed" and "graph launches: 2" in outcome["detail"]


def test_sixteen_bits_are_too_few_for_a_strict_row(tmp_path, monkeypatch):
    open_with(monkeypatch, precision="fp16")
    assert check(tmp_path)["status"] == "wrong"
