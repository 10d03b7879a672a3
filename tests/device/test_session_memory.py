"""What a session gives back when it ends, and what happens when memory is short."""

import gc
import threading

import numpy as np
import pytest

from onnx_gpu import DeviceTensor, Fail, InvalidArgument, OutOfMemory, Stream, get_arena
from onnx_gpu.device import driver
from onnx_gpu.providers.cuda.libraries import handles
from tests.cuda.small_models import cuda_part
from tests.device import lifetimes
from tests.device.lifetimes import held, layer, layer_feed, settled, without_collector
from tests.emulator import install, statuses
from tests.support import CPU, CUDA, assert_same, open_session, parse_model

pytestmark = pytest.mark.usefixtures("idle_device")

KIB, MIB = 1 << 10, 1 << 20

CASES = {
    "layer": (layer, layer_feed(6)),
    "libraries": (lifetimes.both_libraries, lifetimes.both_libraries_feed()),
    "loop": (lifetimes.loop, layer_feed(6)),
}


def use(session, feed):
    for _ in range(3):
        session.run(None, feed)
    stream = Stream()
    session.run(None, feed, device_outputs=True, stream=stream)
    stream.synchronize()
    session.run(None, feed, device_outputs=True)


def idle_handles():
    return sum(map(len, handles._idle_handles.values()))


@pytest.mark.parametrize("ending", ["close", "with", "del", "cycle"])
@pytest.mark.parametrize("case", CASES)
def test_an_ended_session_has_given_everything_back_to_the_driver(emulator, case, ending):
    make_model, feed = CASES[case]
    use(open_session(make_model(), CUDA), feed)  # what the process makes once
    before = settled(emulator), idle_handles()
    with without_collector():
        session = open_session(make_model(), CUDA)
        use(session, feed)
        assert emulator.holdings().graphs > before[0][0].graphs
        if ending == "close":
            session.close()
        elif ending == "with":
            with session:
                pass
        elif ending == "del":
            del session
        else:
            session.itself = session
            del session
            gc.collect()
        assert (held(emulator), idle_handles()) == before


def test_a_run_in_another_thread_outlives_close_and_then_frees_everything(emulator, monkeypatch):
    feed, results = layer_feed(6), []
    open_session(layer(), CUDA).run(None, feed)
    before, session = settled(emulator), open_session(layer(), CUDA)
    session.run(None, feed)
    is_waiting, is_closed, wait = threading.Event(), threading.Event(), driver.wait_for_stream
    monkeypatch.setattr(driver, "wait_for_stream", lambda ptr: (is_waiting.set(), is_closed.wait(), wait(ptr)))
    with without_collector():
        thread = threading.Thread(target=lambda: results.extend(session.run(None, feed)))
        thread.start()
        assert is_waiting.wait(60)
        session.close()
        is_closed.set()
        thread.join()
        assert held(emulator) == before
    assert_same(results, open_session(layer(), CPU).run(None, feed))
    with pytest.raises(Fail, match="closed"):
        session.run(None, feed)


def test_queued_results_outlive_close(gpu):
    feed, stream = layer_feed(6), Stream()
    with open_session(layer(), CUDA) as session:
        (result,) = session.run(None, feed, device_outputs=True, stream=stream)
    assert_same([result.numpy()], open_session(layer(), CPU).run(None, feed))


def test_a_failed_run_leaves_nothing_for_the_collector(emulator):
    feed = lifetimes.both_libraries_feed()
    open_session(lifetimes.both_libraries(), CUDA).run(None, feed)
    before = settled(emulator)
    with without_collector():
        with open_session(lifetimes.both_libraries(), CUDA) as session:
            for device_outputs in False, True:
                try:
                    session.run(None, feed | {"rows": np.int64([9, 0])}, device_outputs=device_outputs)
                except InvalidArgument:
                    continue
                raise AssertionError("the index was not refused")
        assert held(emulator) == before


def test_streams_that_served_one_run_do_not_pile_up(emulator):
    session, feed = open_session(layer(), CUDA), layer_feed(6)
    before = emulator.holdings().streams
    for _ in range(200):
        stream = Stream()
        session.run(None, feed, device_outputs=True, stream=stream)
        stream.synchronize()
    assert emulator.holdings().streams < before + 70


def wide():
    """Its slab takes 1 KiB for each of `n`, and its input and output next to nothing. With `m` it is the reverse."""
    return parse_model(
        """wide (float[n, 1] x, float[m] z) => (y, minus) {
            a = Add (x, row)  b = MatMul (a, w)  y = ReduceMax (b)  minus = Neg (z)
        }""",
        row=np.ones(128, np.float32),
        w=np.ones((128, 128), np.float32),
    )


def wide_feed(slab_kib, staged_kib=1):
    return {"x": np.zeros((slab_kib, 1), np.float32), "z": np.zeros(staged_kib * 128, np.float32)}


@pytest.fixture
def counting(emulator):
    open_session(wide(), CUDA).run(None, wide_feed(8))
    install(count_only=True)
    settled(emulator)
    yield emulator
    get_arena().limit = None


def test_a_full_gpu_takes_back_the_slab_of_another_idle_session(counting):
    idle, busy, arena = open_session(wide(), CUDA), open_session(wide(), CUDA), get_arena()
    idle.run(None, wide_feed(20 * KIB))
    arena.limit = arena.stats().reserved_bytes + 10 * MIB
    busy.run(None, wide_feed(20 * KIB))
    idle.run(None, wide_feed(20 * KIB))
    with pytest.raises(OutOfMemory, match=rf"[\d,]+ more bytes are wanted, the arena holds .* is {arena.limit:,}"):
        busy.run(None, wide_feed(60 * KIB))
    busy.run(None, wide_feed(20 * KIB))


def test_so_does_the_driver_when_it_has_no_room_for_a_graph(counting):
    idle, busy = open_session(wide(), CUDA), open_session(wide(), CUDA)
    idle.run(None, wide_feed(20 * KIB))
    busy.run(None, wide_feed(8))
    before = counting.holdings().device_bytes
    counting.fail_next("graphInstantiate", statuses.OUT_OF_MEMORY)
    busy.run(None, wide_feed(8))
    assert (cuda_part(busy)["captures"], counting.holdings().device_bytes <= before - 20 * MIB) == (1, True)


@pytest.mark.parametrize("device_outputs", [False, True])
def test_what_a_session_kept_from_earlier_runs_never_fails_a_run_that_fits(counting, device_outputs):
    session = open_session(wide(), CUDA, gpu_mem_limit=MIB)
    for sizes in (800, 1), (8, 800), (800, 1), (900, 1):
        session.run(None, wide_feed(*sizes), device_outputs=device_outputs)
    try:
        session.run(None, wide_feed(800, 800), device_outputs=device_outputs)
    except OutOfMemory as error:
        assert "more bytes are wanted, the session holds" in error.reason
        session.run(None, wide_feed(8, 900), device_outputs=device_outputs)  # while the error is alive
    else:
        raise AssertionError("the limit was passed")


@pytest.mark.parametrize("device_outputs", [False, True])
def test_nor_does_the_room_that_a_layout_leaves_to_spare(counting, device_outputs):
    rows = 513  # which a session that has met many lengths rounds up to 544
    roomy, tight = open_session(wide(), CUDA), open_session(wide(), CUDA, gpu_mem_limit=590 * KIB)
    for session in roomy, tight:
        for length in 501, 503, 505, 507, 509, 511, rows:
            session.run(None, wide_feed(length), device_outputs=device_outputs)
    assert [cuda_part(session)["memory"]["slab_bytes"] for session in (roomy, tight)] == [544 * KIB, rows * KIB]


@pytest.mark.parametrize("on_gpu", [False, True])
def test_the_limit_covers_outputs_that_only_pass_an_input_on(counting, on_gpu):
    session = open_session(parse_model("g (float[n] x) => (x, y) { y = Size (x) }"), CUDA, gpu_mem_limit=MIB)
    x = np.zeros(400 * KIB // 4, np.float32)
    feed = {"x": DeviceTensor.from_numpy(x) if on_gpu else x}
    kept = [session.run(["x"], feed, device_outputs=True) for _ in range(2)]
    with pytest.raises(OutOfMemory, match="gpu_mem_limit allows 1,048,576"):
        session.run(["x"], feed, device_outputs=True)
    DeviceTensor.empty([2 * MIB], np.uint8)  # the caller's own are not the session's
    kept.pop()
    session.run(["x"], feed, device_outputs=True)


@pytest.mark.parametrize("place", ["capture", "arena"])
def test_a_session_may_be_collected_in_the_middle_of_anything(emulator, place):
    open_session(layer(), CUDA).run(None, layer_feed(6))
    before, sessions, stream = settled(emulator), [open_session(layer(), CUDA)], Stream()
    sessions[0].run(None, layer_feed(6))
    if place == "capture":
        driver.destroy_graph(driver.capture_graph(stream.ptr, sessions.clear))
    else:
        with get_arena()._lock:
            sessions.clear()
    del stream
    assert settled(emulator) == before
