"""`RunOptions.terminate` and Ctrl-C."""

import signal
import threading

import numpy as np
import pytest

import onnx_gpu
from onnx_gpu.execution.stopping import ctrl_c_deferred
from onnx_gpu.operators.control_flow import Subgraph
from tests.support import CPU, on_both_providers, open_session, parse_model

X = np.ones(4, np.float32)
ENDLESS = {"trips": np.array(2**62), "x": X}


def loop_model(step="after = Add (before, x)"):
    return parse_model(
        f"""g (int64 trips, float[4] x) => (float[4] y) {{
            y = Loop <body = b (int64 i, bool go, float[4] before) => (bool more, float[4] after) {{
                more = Identity (go)  {step}
            }}> (trips, , x)
        }}"""
    )


@pytest.fixture
def in_iteration(monkeypatch):
    """`in_iteration(n, action)` acts as the nth call of a body begins, and gives the list of all calls."""

    def arrange(number, action):
        calls = []

        def counted(original):
            def call(body, *inputs):
                calls.append(body)
                if len(calls) == number:
                    action()
                return original(body, *inputs)

            return call

        monkeypatch.setattr(Subgraph, "__call__", counted(Subgraph.__call__))
        return calls

    return arrange


def assert_still_usable(session):
    assert session.run(None, {"trips": np.array(3), "x": X})[0].tolist() == [4] * 4


@on_both_providers
def test_a_flag_that_is_set_already_stops_the_run_until_it_is_cleared(provider):
    session = open_session(parse_model("g (float[4] x) => (float[4] y) { y = Neg (x) }"), provider)
    options = onnx_gpu.RunOptions()
    options.terminate = True
    with pytest.raises(onnx_gpu.Fail, match="Exiting due to terminate flag being set to true"):
        session.run(None, {"x": X}, options)
    options.terminate = False
    assert session.run(None, {"x": X}, options)[0].tolist() == [-1] * 4


@on_both_providers
def test_another_thread_stops_an_endless_loop(provider, in_iteration):
    session, options, looping = open_session(loop_model(), provider), onnx_gpu.RunOptions(), threading.Event()
    in_iteration(5, looping.set)
    threading.Thread(target=lambda: looping.wait() and setattr(options, "terminate", True), daemon=True).start()
    with pytest.raises(onnx_gpu.Fail, match="terminate"):
        session.run(None, ENDLESS, options)
    assert_still_usable(session)


ITERATING = {
    "a loop with an empty body": (loop_model("after = Identity (before)"), {"trips": np.array(50), "x": X}),
    "Scan": (
        parse_model(
            """g (float[n, 4] x) => (float[n, 4] y) {
                y = Scan <num_scan_inputs = 1, body = b (float[4] row) => (float[4] out) { out = Neg (row) }> (x)
            }"""
        ),
        {"x": np.ones((50, 4), np.float32)},
    ),
    "SequenceMap": (
        parse_model(
            """g (seq(float[4]) x) => (seq(float[4]) y) {
                y = SequenceMap <body = b (float[4] item) => (float[4] out) { out = Neg (item) }> (x)
            }"""
        ),
        {"x": [X] * 50},
    ),
}


@on_both_providers
@pytest.mark.parametrize("case", ITERATING)
def test_the_flag_is_read_in_every_iteration(provider, case, in_iteration):
    (model, feed), options = ITERATING[case], onnx_gpu.RunOptions()
    calls = in_iteration(3, lambda: setattr(options, "terminate", True))
    with pytest.raises(onnx_gpu.Fail, match="terminate"):
        open_session(model, provider).run(None, feed, options)
    assert len(calls) == 3


def test_a_stopped_run_leaves_its_flag_to_no_other(in_iteration):
    session, options = open_session(loop_model(), CPU), onnx_gpu.RunOptions()

    def stop_and_run_another():
        options.terminate = True
        assert_still_usable(session)

    calls = in_iteration(2, stop_and_run_another)
    with pytest.raises(onnx_gpu.Fail, match="terminate"):
        session.run(None, ENDLESS, options)
    assert len(calls) == 2 + 3


@pytest.fixture
def python_handles_ctrl_c():
    """A process that was started in the background ignores it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@on_both_providers
@pytest.mark.usefixtures("python_handles_ctrl_c")
def test_ctrl_c_stops_an_endless_loop(provider, in_iteration):
    session = open_session(loop_model(), provider)
    calls = in_iteration(3, lambda: signal.raise_signal(signal.SIGINT))
    for _ in range(10):  # more than there are run states
        calls.clear()
        with pytest.raises(KeyboardInterrupt):
            session.run(None, ENDLESS)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert_still_usable(session)


@pytest.mark.cuda
@pytest.mark.usefixtures("python_handles_ctrl_c")
def test_ctrl_c_in_a_finalizer_is_not_lost(in_iteration):
    class Interrupted:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    in_iteration(3, Interrupted)
    with pytest.raises(KeyboardInterrupt):
        open_session(loop_model(), "CUDAExecutionProvider").run(None, {"trips": np.array(50), "x": X})


@pytest.mark.usefixtures("python_handles_ctrl_c")
@pytest.mark.parametrize("presses", [1, 2])
def test_one_ctrl_c_waits_for_the_end_and_a_second_does_not(presses):
    survived = 0
    with pytest.raises(KeyboardInterrupt), ctrl_c_deferred(None):
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)
            survived += 1
    assert survived == 1
