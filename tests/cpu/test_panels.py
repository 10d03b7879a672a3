"""Products with rearranged weights."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnx_gpu
from onnx_gpu.providers.cpu import panels, slabs
from tests.support import CPU, assert_same, node_model, parse_model
from tests.support import random_array as rand


@pytest.fixture(autouse=True)
def copies(monkeypatch):
    """The panels that have been made. They are right with any BLAS, so every machine tests them."""
    made = []
    monkeypatch.setattr(panels, "_has_small_kernels", lambda: True)
    monkeypatch.setattr(panels, "lasting_copy", lambda array: made.append(slabs.lasting_copy(array)) or made[-1])
    return made


def session_with_threads(model, threads=1):
    options = onnx_gpu.SessionOptions()
    options.intra_op_num_threads = threads
    return onnx_gpu.InferenceSession(model, options, [CPU])


def assert_product(got, a, b):
    assert_same(got, (a.astype(np.float64) @ b).astype(np.float32), atol=1e-5 * np.sqrt(len(b)))


@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(2, 1000, 640), (38, 2501, 64), (131, 200, 77), (256, 1100, 33)]
)
def test_every_run_gives_the_product(copies, rows, depth, columns, transposed):
    a, b = rand((rows, depth)), rand((depth, columns))
    model, feed = node_model("Gemm", [a, b.T if transposed else b], constant=[1], transB=transposed)
    session = session_with_threads(model)
    first, second, third = (session.run(None, feed)[0] for _ in range(3))
    assert len(copies) == 1
    assert_product(first, a, b)
    assert_same([second, third], [first, first], rtol=0, atol=0)


def test_the_rows_may_be_batched_strided_and_of_any_number(copies):
    b = rand((300, 200))
    session = session_with_threads(node_model("MatMul", [rand((1, 1, 300)), b], constant=[1], dynamic=True)[0])
    for batch, rows in (2, 19), (1, 1), (0, 3), (3, 100), (5, 7):
        a = rand((300, rows, batch)).T
        assert_product(session.run(None, {"in0": a})[0], a, b)
    assert len(copies) == 1


@pytest.mark.parametrize(("constant", "dtype", "threads"), [([], "f4", 1), ([1], "f8", 1), ([1], "f4", 2)])
def test_only_constant_float32_weights_on_one_thread_are_rearranged(copies, constant, dtype, threads):
    a, b = rand((20, 300), dtype), rand((300, 200), dtype)
    model, feed = node_model("MatMul", [a, b], constant=constant)
    session = session_with_threads(model, threads)
    for _ in range(3):
        assert_product(session.run(None, feed)[0].astype(np.float32), a, b)
    assert not copies


def test_layers_share_the_panels_of_one_weight_but_not_those_of_its_transpose(copies):
    x, w = rand((20, 256)), rand((256, 256))
    text = """g (float[20, 256] x) => (float[20, 256] a, float[20, 256] b, float[20, 256] c) {
        a = MatMul(x, w)  b = Gemm(x, w)  c = Gemm <transB = 1> (x, w)
    }"""
    for got, weights in zip(session_with_threads(parse_model(text, w=w)).run(None, {"x": x}), [w, w, w.T], strict=True):
        assert_product(got, x, weights)
    assert len(copies) == 2


def test_threads_may_race_to_rearrange(copies):
    b, feeds = rand((600, 256)), [rand((10 + rows, 600)) for rows in range(16)]
    session = session_with_threads(node_model("MatMul", [feeds[0], b], constant=[1], dynamic=True)[0])
    with ThreadPoolExecutor(4) as pool:
        for a, (got,) in zip(feeds, pool.map(lambda a: session.run(None, {"in0": a}), feeds), strict=True):
            assert_product(got, a, b)
    assert len(copies) == 1


def resident_kilobytes(file):
    lines = Path("/proc/self/smaps").read_text().partition(str(file))[2].splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("Rss:"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's mappings")
def test_mapped_weights_are_let_go_and_still_serve_other_shapes(tmp_path):
    a, b = rand((300, 1024)), rand((1024, 1024))
    model = node_model("MatMul", [a, b], constant=[1], dynamic=True)[0]
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    session = session_with_threads(tmp_path / "model.onnx")
    session.run(None, {"in0": a[:8]})
    assert resident_kilobytes(tmp_path / "weights") == b.nbytes // 1024
    session.run(None, {"in0": a[:8]})
    assert resident_kilobytes(tmp_path / "weights") == 0
    assert_product(session.run(None, {"in0": a})[0], a, b)


def test_copies_are_aligned_and_apart_and_their_slab_goes_with_them(monkeypatch):
    monkeypatch.setattr(slabs, "_SLAB_BYTES", 1000)
    monkeypatch.setattr(slabs, "_latest", None)
    arrays = [rand((size, 3)).T for size in (1, 30, 40, 500, 7)]
    kept = [slabs.lasting_copy(array) for array in arrays]
    assert_same(kept, arrays, rtol=0, atol=0)
    assert {copy.ctypes.data % 64 for copy in kept} == {0}
    latest = weakref.ref(kept[-1].base)
    del kept
    gc.collect()
    assert latest() is None
