"""A child that is forked after CUDA was used is told to spawn. Each test has a process of its own to fork."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from onnx_gpu import EPFail
from onnx_gpu.device import driver
from tests.emulator import statuses

PRELUDE = """
import faulthandler, gc, os, sys, threading, traceback, warnings
import numpy as np
import pytest
import onnx_gpu
from tests.device.lifetimes import layer, layer_feed
from tests.support import CPU, CUDA, assert_same, open_session
gpu = __import__("tests.emulator").emulator.install() if sys.argv[1] == "emulated" else None
feed, on_cpu = layer_feed(6), open_session(layer(), CPU)
want = on_cpu.run(None, feed)

def in_a_child(work):
    if not (child := os.fork()):
        faulthandler.dump_traceback_later(60, exit=True)
        try:
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""


def run_script(gpu, script):
    arguments = [sys.executable, "-c", PRELUDE + textwrap.dedent(script), "emulated" if gpu else "real"]
    done = subprocess.run(arguments, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0 and "Exception" not in done.stderr, done.stderr
    return done.stdout


def test_a_child_of_a_process_that_used_cuda(gpu):
    run_script(
        gpu,
        """
        from onnx_gpu.device import device
        from onnx_gpu.providers.cuda import kernel_cache
        from onnx_gpu.execution.collector import collection_paused

        def run_async():
            results, is_done = [], threading.Event()
            on_cpu.run_async(None, feed, lambda got, *_: (results.extend(got), is_done.set()), None)
            assert is_done.wait(30)
            return results

        run_async()
        session, stream, arena = open_session(layer(), CUDA), onnx_gpu.Stream(), onnx_gpu.get_arena()
        for _ in range(3):
            (tensor,) = session.run(None, feed, device_outputs=True, stream=stream)

        def child():
            global session, stream, tensor
            calls = gpu and (gpu.calls, gpu.holdings())
            for touch in (
                lambda: session.run(None, feed),
                lambda: session.run(None, feed, device_outputs=True),
                lambda: tensor.numpy(),
                lambda: stream.synchronize(),
                lambda: onnx_gpu.DeviceTensor.empty([1], np.float32),
                onnx_gpu.Stream,
                arena.stats,
                arena.shrink,
            ):
                with pytest.raises(onnx_gpu.EPFail, match="forked.*spawn"):
                    touch()
            with pytest.warns(onnx_gpu.FallbackWarning, match="spawn"):
                assert onnx_gpu.get_available_providers() == [CPU]
            with pytest.warns(onnx_gpu.FallbackWarning, match="spawn"):
                assert_same(onnx_gpu.InferenceSession(layer()).run(None, feed), want)
            with warnings.catch_warnings(action="ignore"), pytest.raises(onnx_gpu.EPFail, match="spawn"):
                open_session(layer(), CUDA)
            with warnings.catch_warnings(action="error"):
                assert_same([open_session(layer(), CPU).run(None, feed), run_async()], [want, want])
            assert gc.isenabled()
            session.close()
            del session, stream, tensor
            gc.collect()
            assert calls == (gpu and (gpu.calls, gpu.holdings()))

        # As if other threads were in the middle of everything.
        from onnx_gpu.device.stream import _settling
        with device._devices_lock, arena._lock, kernel_cache._loading, _settling, session._lock, on_cpu._lock:
            with collection_paused():
                in_a_child(child)
        assert_same([session.run(None, feed), [tensor.numpy()]], [want, want])
        """,
    )


@pytest.mark.slow
def test_a_fork_before_any_use_of_cuda_is_fine_and_so_is_a_thread_that_outlives_the_main_one(gpu):
    printed = run_script(
        gpu,
        """
        def use_the_gpu():
            assert_same(open_session(layer(), CUDA).run(None, feed), want)
            print("right", flush=True)

        in_a_child(use_the_gpu)
        import onnx_gpu.providers.cuda.provider
        threading.Thread(target=lambda: (threading.main_thread().join(), use_the_gpu())).start()
        """,
    )
    assert printed.split() == ["right", "right"]


def test_the_advice_is_also_given_where_only_another_library_had_used_cuda(emulator):
    emulator.fail_next("getDeviceCount", statuses.NOT_INITIALISED)
    with pytest.raises(EPFail, match="spawn"):
        driver.count_devices()
