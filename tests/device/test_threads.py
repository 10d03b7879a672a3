"""Many threads at once, with Python made to switch between them at almost every step."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import onnx_gpu
from onnx_gpu import Stream
from onnx_gpu.execution import collector
from tests.cuda.small_models import encoder, encoder_feed
from tests.device import lifetimes
from tests.device.lifetimes import layer, layer_feed
from tests.emulator import install
from tests.support import CPU, CUDA, assert_same, open_session

pytestmark = pytest.mark.usefixtures("idle_device")


def at_once(*jobs, meanwhile=()):
    """The results of `jobs`. Each of `meanwhile` is repeated until they have ended."""
    start, are_done, interval = threading.Barrier(len(jobs)), threading.Event(), sys.getswitchinterval()

    def repeat(disturb):
        disturb()
        while not are_done.is_set():
            disturb()

    def begin(job):
        start.wait()
        return job()

    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(len(jobs) + len(meanwhile)) as pool:
        disturbers = [pool.submit(repeat, each) for each in meanwhile]
        try:
            results = list(pool.map(begin, jobs))
        finally:
            are_done.set()
            sys.setswitchinterval(interval)
    for each in disturbers:
        each.result()
    return results


def runs(session, feeds, way):
    """A job. It keeps every output until the end, so that one which a later run changes is found wrong."""
    stream = Stream(int(session.get_provider_options()[CUDA]["device_id"]))
    options = [{}, {"device_outputs": True}, {"device_outputs": True, "stream": stream}][way % 3]

    def job():
        results = [session.run(None, feed, **options) for feed in feeds]
        return [[each.numpy() if options else each for each in result] for result in results]

    return job


def assert_right(model, feeds_by_job, results_by_job):
    on_cpu = open_session(model, CPU)
    for feeds, results in zip(feeds_by_job, results_by_job, strict=True):
        assert_same(results, [on_cpu.run(None, feed) for feed in feeds], atol=1e-5)


@pytest.mark.parametrize("make_model", [layer, pytest.param(lifetimes.loop, marks=pytest.mark.slow)])
def test_eight_threads_share_a_session_while_much_else_goes_on(make_model):
    import cupy

    def open_and_close():
        with open_session(layer(), CUDA) as other:
            for _ in range(2):
                other.run(None, layer_feed(7))

    def use_cupy(runtime=cupy.cuda.runtime):
        stream, memory = runtime.streamCreateWithFlags(runtime.streamNonBlocking), runtime.malloc(256)
        runtime.streamSynchronize(stream)
        runtime.free(memory)
        runtime.streamDestroy(stream)

    session = open_session(make_model(), CUDA)
    feeds = [[layer_feed(5 + (job + run) % 6, seed=100 * job + run) for run in range(12)] for job in range(8)]
    jobs = [runs(session, own, way) for way, own in enumerate(feeds)]
    disturbers = [open_and_close, use_cupy, onnx_gpu.get_arena().shrink, onnx_gpu.get_arena().relieve]
    assert_right(make_model(), feeds, at_once(*jobs, meanwhile=disturbers))
    assert gc.isenabled()


@pytest.mark.slow
def test_sessions_are_lowered_side_by_side():
    feeds = [[encoder_feed(2, 5, seed)] for seed in range(4)]
    jobs = [runs(open_session(encoder(), CUDA), own, way=0) for own in feeds]
    assert_right(encoder(), feeds, at_once(*jobs))
    assert gc.isenabled()


def test_two_gpus_work_side_by_side(emulator):
    install(device_count=2)
    sessions = [open_session(layer(), CUDA, device_id=device_id) for device_id in (0, 1)]
    feeds = [[layer_feed(6, seed=10 * job + run) for run in range(4)] for job in range(6)]
    assert_right(layer(), feeds, at_once(*(runs(sessions[way % 2], own, way) for way, own in enumerate(feeds))))
    assert np.all([onnx_gpu.get_arena(device_id).stats().in_use_bytes for device_id in (0, 1)])


def test_a_pause_of_the_collector_that_ends_as_another_begins_leaves_it_on(monkeypatch):
    first, isenabled = collector.collection_paused(), gc.isenabled
    first.__enter__()
    monkeypatch.setattr(gc, "isenabled", lambda: (isenabled(), first.__exit__(None, None, None))[0])
    with collector.collection_paused():
        monkeypatch.undo()
    assert gc.isenabled()
