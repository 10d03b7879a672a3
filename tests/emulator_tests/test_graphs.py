"""Capture and replay."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from onnx_gpu.device import driver, transfer
from onnx_gpu.device.device import get_arena
from onnx_gpu.device.stream import Stream
from onnx_gpu.device.tensor import DeviceTensor
from onnx_gpu.errors import EPFail
from onnx_gpu.providers.cuda.launch import Graph, Launch
from tests.emulator import EmulatorFault, statuses
from tests.emulator_tests.harness import ADD_ONE, Written, add_one, floats, record, region

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("emulator")]


def test_capture_runs_nothing_and_a_replay_is_one_submission(emulator):
    def counts() -> np.ndarray:
        return np.array([emulator.captures, emulator.submissions, emulator.launches])

    x, stream, before = floats(8), Stream(), counts()
    launches = 3 * [add_one(x, x)]
    graph = Graph(launches, stream)
    stream.synchronize()
    assert (counts() - before).tolist() == [1, 0, 0]
    graph.replay(stream, lambda: launches)
    graph.replay(stream, lambda: launches)
    del graph  # the driver keeps a graph until its launches have run
    stream.synchronize()
    assert (counts() - before).tolist() == [1, 2, 6]
    assert x.numpy()[0] == 6


@pytest.mark.parametrize("change", ["scalar", "address", "grid", "kernel", "more launches", "fewer launches"])
def test_a_stale_frozen_argument(change):
    y, x, other, stream = floats(8), floats(8), floats(8), Stream()
    graph = Graph([add_one(y, x)], stream)
    current = {
        "scalar": [add_one(y, x, 7)],
        "address": [add_one(y, other)],
        "grid": [record(ADD_ONE, Written(y), x, np.int32(8), blocks=2)],
        "kernel": [record(ADD_ONE.replace("+ 1", "+ 2"), Written(y), x, np.int32(8))],
        "more launches": 2 * [add_one(y, x)],
        "fewer launches": [],
    }[change]
    with pytest.raises(EmulatorFault, match=r"^stale .*probe"):
        graph.replay(stream, lambda: current)


def test_a_stale_library_call(emulator):
    def gemm(rows: int) -> list[Launch]:
        return [Launch("gemm", (), lambda stream: emulator.enqueue_library_call(stream.ptr, "gemm", rows, [], list))]

    stream = Stream()
    graph = Graph(gemm(4), stream)
    graph.replay(stream, lambda: gemm(4))
    with pytest.raises(EmulatorFault, match="holds gemm with 4, but a direct launch would now pass 5"):
        graph.replay(stream, lambda: gemm(5))


def test_a_replay_is_checked_against_the_regions_of_its_own_run():
    parameters, first, second, stream = DeviceTensor.empty([1], np.uint64), floats(128), floats(128), Stream()
    fill = record("KERNEL probe(float **y) { (*y)[threadIdx.x] = 1; }", parameters)

    def filling(output: DeviceTensor) -> list[Launch]:
        return [fill._replace(regions=(*fill.regions, region(Written(output))))]

    graph = Graph(filling(first), stream)
    transfer.upload(parameters.ptr, np.array([second.ptr], np.uint64), stream)
    graph.replay(stream, lambda: filling(second))
    stream.synchronize()
    assert (first.numpy()[0], second.numpy()[0]) == (0, 1)
    graph.replay(stream, lambda: filling(first))
    with pytest.raises(EmulatorFault, match="out-of-bounds"):
        stream.synchronize()


def test_a_graph_keeps_no_memory_alive():
    x, stream = floats(8), Stream()
    launches = [add_one(x, x)]
    graph = Graph(launches, stream)
    del x
    get_arena().stats()
    graph.replay(stream, lambda: launches)
    with pytest.raises(EmulatorFault, match="use after free"):
        stream.synchronize()


@pytest.mark.parametrize("mistake", ["malloc", "arena", "own stream", "other stream", "event", "wait"])
def test_capture_refuses_allocation_and_waiting_and_leaves_the_stream_usable(mistake):
    x, stream, other = floats(8), Stream(), Stream()
    event = other.record()
    issue = {
        "malloc": lambda stream: driver.allocate_device_memory(256),
        "arena": lambda stream: DeviceTensor.empty([1], np.float32),
        "own stream": lambda stream: stream.synchronize(),
        "other stream": lambda stream: other.synchronize(),
        "event": lambda stream: event.synchronize(),
        "wait": lambda stream: stream.wait(event),
    }[mistake]
    launches = [add_one(x, x)]
    with pytest.raises(EPFail, match="cudaErrorStreamCaptureInvalidated"):
        Graph([*launches, Launch("mistake", (), issue)], stream)
    Graph(launches, stream).replay(stream, lambda: launches)
    stream.synchronize()
    assert x.numpy()[0] == 1


def test_other_threads_may_allocate_and_wait_during_a_capture():
    results = []
    with ThreadPoolExecutor(1) as pool:
        Graph(
            [Launch("pause", (), lambda _: results.append(pool.submit(lambda: floats(1, 3).numpy()).result()))],
            Stream(),
        )
    assert results == [3]


def test_an_injected_failure_ends_the_capture(emulator):
    stream = Stream()
    emulator.fail_next("streamEndCapture", statuses.CAPTURE_INVALIDATED)
    with pytest.raises(EPFail, match="cudaErrorStreamCaptureInvalidated"):
        Graph([], stream)
    stream.synchronize()
