"""Every way to reduce gives the right numbers, and the default follows the card."""

import dataclasses

import numpy as np
import onnx_ir as ir
import pytest

from onnx_gpu.providers.cuda.choices import Choices
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.kernels.reductions import CANDIDATES, reduce
from onnx_gpu.providers.cuda.kernels.scan import SUM, scan
from onnx_gpu.providers.cuda.sizes.dim import Guards
from onnx_gpu.providers.cuda.target import Target
from tests.cuda.preferences import prefer
from tests.cuda.small_models import cuda_part
from tests.support import CPU, CUDA, assert_same, open_session, parse_model, random_array

SPLIT, ROW = "split_reduction", "row_reduction"


def builder_with_rows(multiprocessors, rows, length):
    target = dataclasses.replace(Target.typical(90, allow_tf32=False), multiprocessors=multiprocessors)
    builder = Builder(Guards(), target, Choices())
    builder.node = ir.node("ReduceSum", [])
    return builder, builder.empty((rows, length), np.dtype(np.float32))


@pytest.mark.parametrize(
    ("multiprocessors", "length", "listed"),
    [
        (132, 50_000, (SPLIT, ROW)),
        (40, 50_000, (ROW, SPLIT)),
        (132, 9000, (SPLIT, ROW)),
        (132, 5000, (ROW, SPLIT)),
        (132, 500, (ROW,)),
    ],
)
def test_long_rows_are_split_only_where_they_would_leave_the_card_idle(multiprocessors, length, listed):
    builder, x = builder_with_rows(multiprocessors, 64, length)
    assert reduce("add", x, [1], builder).candidates == listed


@pytest.mark.parametrize(("multiprocessors", "launches"), [(132, 2), (40, 1)])
def test_so_are_the_rows_of_a_scan(multiprocessors, launches):
    builder, x = builder_with_rows(multiprocessors, 500, 10_000)
    scan(x, 1, SUM, builder)
    assert len(builder.steps) == launches


@pytest.mark.cuda
@pytest.mark.parametrize("name", [each.name for each in CANDIDATES])
@pytest.mark.parametrize(
    "nodes",
    ["y = ReduceMean (x, axes)", "y = ArgMin <axis = 2> (x)", "y = Softmax (x)"],
    ids=["mean", "position", "softmax"],
)
def test_each_candidate(monkeypatch, name, nodes):
    prefer(monkeypatch, name)
    model = parse_model(f"g (float[2, 3, n] x) => (y) {{ {nodes} }}", axes=[0, 2])
    session, oracle = open_session(model, CUDA), open_session(model, CPU)
    for length in (4099, 7):
        feed = {"x": random_array((2, 3, length))}
        assert_same(session.run(None, feed), oracle.run(None, feed), atol=1e-6)
        launches = cuda_part(session)["launches"]
        assert launches[0]["candidates"][0] == name and set(launches[0]["candidates"]) == {SPLIT, ROW}
        assert (launches[0]["blocks"] > 6) == (name == SPLIT)
