"""After a fault that poisons a GPU's context, nothing on that GPU pretends to work. And other failures pass."""

import numpy as np
import pytest

from onnx_gpu import DeviceTensor, EPFail, FallbackWarning, OutOfMemory, Stream
from onnx_gpu.providers.cuda.libraries.caches import forget_setups
from tests.cuda.small_models import launch_names
from tests.device.lifetimes import layer, layer_feed
from tests.emulator import install, statuses
from tests.support import CPU, CUDA, assert_same, open_session

pytestmark = pytest.mark.usefixtures("idle_device")

POISONED = "GPU 0 cannot be used any more.* the process must restart. The first error was: .*cudaErrorIllegalAddress"
FEED = layer_feed(6)


def assert_right(results):
    assert_same(results, open_session(layer(), CPU).run(None, FEED))


@pytest.mark.parametrize("first", range(6))
def test_whichever_call_comes_first_says_so_and_so_do_all_later_ones(emulator, first):
    session, stream = open_session(layer(), CUDA), Stream()
    for _ in range(3):
        session.run(None, FEED)
    (finished,) = session.run(None, FEED, device_outputs=True)
    passed = stream.record()
    passed.synchronize()
    (unfinished,) = session.run(None, FEED, device_outputs=True, stream=stream)
    emulator.poison_context()
    reach_the_driver = [
        lambda: session.run(None, FEED),
        lambda: session.run(None, FEED, device_outputs=True, stream=stream),
        lambda: Stream(0).synchronize(),
        finished.numpy,
        unfinished.numpy,
        lambda: open_session(layer(), CUDA).run(None, FEED),
    ]
    others = [
        passed.synchronize,
        lambda: passed.done,
        finished.__dlpack__,
        lambda: finished.__cuda_array_interface__,
        lambda: DeviceTensor.empty([1], np.float32),
        lambda: open_session(layer(), CUDA),
    ]
    reasons = set()
    for call in reach_the_driver[first], *reach_the_driver, *others:
        with pytest.raises(EPFail, match=POISONED) as raised:
            call()
        reasons.add(raised.value.reason)
    assert len(reasons) == 1
    session.close()
    assert_right(open_session(layer(), CPU).run(None, FEED))


def test_another_gpu_goes_on_and_is_not_blamed(emulator):
    install(device_count=2)
    sessions = [open_session(layer(), CUDA, device_id=device_id) for device_id in (0, 1)]
    (lost,) = sessions[1].run(None, FEED, device_outputs=True, stream=Stream(1))
    emulator.poison_context(1)
    with pytest.raises(EPFail, match="GPU 1 cannot be used any more"):
        lost.numpy()  # while GPU 0 is current
    Stream(0).synchronize()
    assert_right(sessions[0].run(None, FEED))


def test_a_failure_that_leaves_the_context_working_is_not_taken_for_poison(emulator):
    session = open_session(layer(), CUDA)
    emulator.fail_next("launchKernel", statuses.LAUNCH_FAILURE)
    with pytest.raises(EPFail) as raised:
        session.run(None, FEED)
    assert "restart" not in raised.value.reason
    Stream(0).synchronize()
    assert_right(session.run(None, FEED))


def fail_planning_twice(emulator, status):
    open_session(layer(), CUDA).run(None, FEED)  # the check at first use
    forget_setups()
    for _ in range(2):
        emulator.fail_next("cublasLtMatmulAlgoGetHeuristic", status)


def test_a_library_that_keeps_failing_is_passed_over_by_that_session_alone(emulator):
    fail_planning_twice(emulator, statuses.INVALID_VALUE)
    with pytest.warns(FallbackWarning, match="failed twice"):
        assert_right(open_session(layer(), CUDA).run(None, FEED))
    later = open_session(layer(), CUDA)
    assert_right(later.run(None, FEED))
    assert "cublaslt_gemm" in launch_names(later)


def test_a_library_that_is_out_of_memory_is_used_once_there_is_some(emulator):
    fail_planning_twice(emulator, statuses.OUT_OF_MEMORY)
    for _ in range(2):  # and as often when the run tries again, having let go of its state's memory
        emulator.fail_next("cublasLtMatmulAlgoGetHeuristic", statuses.OUT_OF_MEMORY)
    session = open_session(layer(), CUDA)
    with pytest.raises(OutOfMemory, match="ALLOC_FAILED"):
        session.run(None, FEED)
    assert_right(session.run(None, FEED))
    assert "cublaslt_gemm" in launch_names(session)
