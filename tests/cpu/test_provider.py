"""The CPU provider's engine: what holds whichever operators a model has."""

import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl

import onnx_gpu
from onnx_gpu.errors import Fail
from onnx_gpu.providers.cpu.ops import matrices
from tests.operators.node_cases import INF, NAN, floats, ints
from tests.support import (
    CPU,
    assert_same,
    node_model,
    open_session,
    parse_model,
    run_node,
)
from tests.support import random_array as rand

CHAIN = "g (float[N] x0) => (float[N] x20) { " + " ".join(f"x{step + 1} = Sin(x{step})" for step in range(20)) + " }"


def blas_threads():
    return {library["num_threads"] for library in threadpoolctl.threadpool_info() if library["user_api"] == "blas"}


def test_a_value_is_freed_at_its_last_use():
    session, x = open_session(parse_model(CHAIN), CPU), np.ones(250_000, np.float32)
    tracemalloc.start()
    try:
        session.run(None, {"x0": x})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert x.nbytes < peak < 2.5 * x.nbytes


def test_threads_share_a_session():
    session, feeds = open_session(parse_model(CHAIN), CPU), [{"x0": rand((5000 + size,))} for size in range(32)]
    alone = [session.run(None, feed) for feed in feeds]
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(lambda feed: session.run(None, feed), feeds)), alone, rtol=0, atol=0)


@pytest.mark.parametrize("in_another_thread", [False, True])
def test_the_thread_limit_holds_during_a_run_and_ends_with_it(monkeypatch, in_another_thread):
    seen = []
    monkeypatch.setattr(matrices, "_for_blas", lambda x: seen.append(blas_threads()) or x)
    options = onnx_gpu.SessionOptions()
    options.intra_op_num_threads = 1
    model, feed = node_model("MatMul", [rand((2, 2))] * 2)
    session = onnx_gpu.InferenceSession(model, options, [(CPU, {"arena_extend_strategy": "kSameAsRequested"})])
    with threadpoolctl.threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as pool:
        if in_another_thread:
            pool.submit(session.run, None, feed).result()
        else:
            session.run(None, feed)
        assert blas_threads() == {2}
    assert seen and all(1 in counts for counts in seen)


@pytest.mark.filterwarnings("error")
def test_the_callers_numpy_error_settings_do_not_matter():
    with np.errstate(all="raise"):
        assert_same(run_node(CPU, "Log", [floats(0, -1)]), [floats(-INF, NAN)])


def test_the_callers_numpy_buffer_size_is_left_as_it_was():
    before = np.getbufsize()
    run_node(CPU, "Log", [floats(1)])
    assert np.getbufsize() == before


def test_half_precision_stays_wide_between_nodes_until_a_cast_or_an_output():
    model = parse_model("""g (float16[1] x) => (float16[1] square, float16[1] root, float[1] cast) {
        square = Mul(x, x)  root = Sqrt(square)  cast = Cast <to = 1> (square)
    }""")
    results = open_session(model, CPU).run(None, {"x": np.float16([300])})
    assert_same(results, [np.float16([INF]), np.float16([300]), floats(INF)])


def test_an_error_names_the_node_and_the_session_lives_on():
    model, feed = node_model("Add", [rand((2,)), rand((3,))], dynamic=True)
    session = open_session(model, CPU)
    with pytest.raises(Fail, match=r"node 'tested' \(Add\) with input shapes \[2\], \[3\]: shapes"):
        session.run(None, feed)
    assert_same(session.run(None, {"in0": floats(1), "in1": floats(2)}), [floats(3)])


@pytest.mark.parametrize("op_type", ["MatMul", "Erf", "Softmax", "Conv", "MaxPool", "Gather", "Resize"])
def test_an_input_may_have_any_strides(op_type):
    others, attributes = {
        "MatMul": ([rand((1, 3, 5, 2))], {}),
        "Conv": ([rand((3, 1, 2, 2))], {"group": 3}),
        "MaxPool": ([], {"kernel_shape": [2, 2]}),
        "Gather": ([ints(1, -1)], {"axis": 2}),
        "Resize": ([None, floats(1, 1, 2, 2)], {"mode": "linear"}),
    }.get(op_type, ([], {}))
    x = np.broadcast_to(rand((10, 4, 3)).T[:, ::-1, ::2], (2, 3, 4, 5))
    assert_same(
        run_node(CPU, op_type, [x, *others], **attributes), run_node(CPU, op_type, [x.copy(), *others], **attributes)
    )


def test_a_fork_waits_for_a_process_wide_lock_that_another_thread_holds():
    script = """
import os, threading, time
from onnx_gpu.providers.cpu import threads
def hold():
    with threads._lock:
        held.set()
        time.sleep(0.3)
held = threading.Event()
threading.Thread(target=hold).start()
held.wait()
if not os.fork():
    os._exit(threads._lock.locked())
raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=120).returncode == 0
