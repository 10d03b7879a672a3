"""Work is deferred and memory is watched, so that mistakes in ordering and lifetime show."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from onnx_gpu.device import driver
from onnx_gpu.device.arena import Allocator
from onnx_gpu.device.device import get_arena, get_device
from onnx_gpu.device.stream import LEGACY_STREAM, PER_THREAD_STREAM, Stream, work_on
from onnx_gpu.device.tensor import DeviceTensor
from onnx_gpu.device.transfer import host_bytes
from onnx_gpu.errors import EPFail
from onnx_gpu.providers.cuda import launch
from onnx_gpu.providers.cuda.launch import Launch, Region
from tests.emulator import EmulatorFault, install, statuses
from tests.emulator_tests.harness import Written, add_one, floats, region, run

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("emulator")]


@pytest.mark.parametrize(("waits", "wanted"), [(True, 2), (False, 1)])
def test_a_missing_stream_wait_gives_a_wrong_answer(waits, wanted):
    x, y, z = floats(8), floats(8), floats(8)
    producer, consumer = Stream(), Stream()
    launch.issue_all([add_one(y, x)], producer)
    if waits:
        consumer.wait(producer.record())
    launch.issue_all([add_one(z, y)], consumer)
    consumer.synchronize()
    np.testing.assert_array_equal(z.numpy(), wanted)


def test_only_what_is_waited_for_runs():
    x, stream = floats(8), Stream()
    launch.issue_all([add_one(x, x)], stream)
    first = stream.record()
    launch.issue_all([add_one(x, x)], stream)
    second = stream.record()
    assert not any(first.done for _ in range(10))
    first.synchronize()
    assert (first.done, second.done, x.numpy()[0]) == (True, False, 1)


def test_pinned_memory_is_read_late():
    x, pinned, stream = floats(1), get_device().allocate_pinned(4), Stream()
    host_bytes(pinned).view(np.float32)[:] = 1
    driver.copy_to_device(x.ptr, pinned.address, 4, stream.ptr)
    host_bytes(pinned).view(np.float32)[:] = 2
    stream.synchronize()
    assert x.numpy()[0] == 2


def test_pageable_memory_is_refused():
    x, array = floats(1), np.zeros(1, np.float32)
    with pytest.raises(EmulatorFault, match="is not pinned memory"):
        driver.copy_to_device(x.ptr, array.ctypes.data, 4, Stream().ptr)


def test_memory_is_poisoned_when_fresh_and_when_freed():
    assert np.isnan(DeviceTensor.empty([100], np.float32).numpy()).all()
    for allocate in (get_device().allocate, get_device().allocate_pinned):
        block = allocate(100)
        address = block.address
        ctypes.memset(address, 0, 100)
        del block
        get_device().arena.stats(), get_device().pinned_arena.stats()  # these take the block back
        assert ctypes.string_at(address, 100) == b"\xff" * 100


@pytest.mark.parametrize("is_reused", [False, True])
def test_use_after_free(is_reused):
    arena = Allocator("memory with no other user", driver.allocate_device_memory, driver.free_device_memory)
    y, block, stream = floats(100), arena.allocate(400), Stream()
    launch.issue_all([add_one(y, DeviceTensor.from_pointer(block.address, [100], np.float32))], stream)
    del block
    arena.stats()
    _successor = arena.allocate(400) if is_reused else None
    with pytest.raises(EmulatorFault, match=f"^probe: use after free: .*{'new owner' if is_reused else 'no live'}"):
        stream.synchronize()


def test_a_block_marked_as_used_outlives_its_tensor():
    y, x, stream = floats(100), floats(100), Stream()
    launch.issue_all([add_one(y, x)], stream)
    work_on(stream, [x._block])
    del x
    get_arena().stats()
    stream.synchronize()
    np.testing.assert_array_equal(y.numpy(), 1)


def test_pinned_memory_freed_before_its_copy():
    x, pinned, stream = floats(1), get_device().allocate_pinned(4), Stream()
    driver.copy_to_device(x.ptr, pinned.address, 4, stream.ptr)
    del pinned
    get_device().pinned_arena.stats()
    with pytest.raises(EmulatorFault, match=r"^copy to the device: use after free"):
        stream.synchronize()


def test_a_region_must_fit_its_block():
    y, x = floats(100), floats(100)
    with pytest.raises(EmulatorFault, match="run past the end of their block of 400"):
        run(add_one(y, x)._replace(regions=(Region(y.ptr, 404, False, True), region(x))))


def test_memory_straight_from_the_driver_can_be_used_until_it_is_freed():
    address = driver.allocate_device_memory(400)
    y, x = DeviceTensor.from_pointer(address, [100], np.float32), floats(100)
    run(add_one(y, x))
    np.testing.assert_array_equal(y.numpy(), 1)
    driver.free_device_memory(address)
    with pytest.raises(EmulatorFault, match="use after free"):
        run(add_one(y, x))


def test_devices_are_kept_apart():
    install(device_count=2)
    here, there = floats(8), DeviceTensor.from_numpy(np.zeros(8, np.float32), 1)
    with pytest.raises(EmulatorFault, match="are on GPU 1, but the work runs on GPU 0"):
        run(add_one(here, there))
    with pytest.raises(EmulatorFault, match="loaded on GPU 0, the stream is on GPU 1"):
        launch.issue_all([add_one(there, there)], Stream(1))


def test_threads_share_the_device(emulator):
    def count_to(goal: int) -> float:
        x = floats(1000)
        for _ in range(goal):
            run(add_one(x, x))
        return x.numpy()[-1]

    goals, before = [20, 30, 40, 50], emulator.launches
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count_to, goals)) == goals
    assert emulator.launches - before == sum(goals)


def test_counters(emulator):
    x = floats(8)
    launches, submissions = emulator.launches, emulator.submissions
    stream = Stream()
    launch.issue_all([add_one(x, x)], stream)
    copy = x.copy(stream=stream)
    assert (emulator.launches - launches, emulator.submissions - submissions) == (0, 2)
    copy.numpy(), floats(8)  # copies to and from the host count as neither
    assert (emulator.launches - launches, emulator.submissions - submissions) == (2, 2)


def test_count_only_mode_copies_and_counts_but_does_not_compute(emulator):
    assert install(count_only=True) is emulator
    x, before = floats(8, 5), emulator.launches
    run(add_one(x, x))
    assert (x.copy().numpy()[0], emulator.launches - before) == (5, 2)
    install()
    run(add_one(x, x))
    assert x.numpy()[0] == 6


def test_an_injected_failure_happens_once(emulator):
    emulator.fail_next("streamCreateWithFlags", statuses.LAUNCH_FAILURE)
    with pytest.raises(EPFail, match="cudaErrorLaunchFailure"):
        Stream()
    Stream()
    with pytest.raises(ValueError, match="is not one of"):
        emulator.fail_next("streamCreat", statuses.LAUNCH_FAILURE)


def library_call(emulator, declared, touched, compute) -> Launch:
    return Launch("gemm", declared, lambda stream: emulator.enqueue_library_call(stream.ptr, "mm", 1, touched, compute))


def test_a_library_call_is_deferred_counted_and_skipped_when_only_counting(emulator):
    x, stream, calls, before = floats(8), Stream(), [], emulator.launches
    record = library_call(emulator, (region(x),), [region(x)], lambda: calls.append("ran"))
    launch.issue_all([record], stream)
    assert calls == []
    stream.synchronize()
    install(count_only=True)
    run(record)
    assert (calls, emulator.launches - before) == (["ran"], 2)


def test_a_library_call_is_held_to_its_regions(emulator):
    x = floats(8)
    with pytest.raises(EmulatorFault, match=r"^mm \(launch gemm\): it writes 32 bytes"):
        run(library_call(emulator, (region(x),), [region(Written(x))], list))
    with pytest.raises(EmulatorFault, match="it reads 32 bytes"):
        run(library_call(emulator, (region(x.view([7])),), [region(x)], list))


def test_errors_in_library_stand_ins_become_faults(emulator):
    def fail() -> None:
        raise RuntimeError("bad layout")

    with pytest.raises(EmulatorFault, match="RuntimeError: bad layout"):
        run(library_call(emulator, (), [], fail))
    emulator.report_fault(RuntimeError("met in a callback"))
    with pytest.raises(EmulatorFault, match="met in a callback"):
        Stream()
    Stream()


@pytest.mark.parametrize(
    ("producer", "consumer", "is_ordered"),
    [
        (PER_THREAD_STREAM, PER_THREAD_STREAM, False),
        (PER_THREAD_STREAM, LEGACY_STREAM, True),
        (LEGACY_STREAM, PER_THREAD_STREAM, True),
        (0, LEGACY_STREAM, True),
    ],
)
def test_default_streams_in_two_threads(producer, consumer, is_ordered):
    x, y, z = floats(8), floats(8), floats(8)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(launch.issue_all, [add_one(y, x)], Stream.from_pointer(producer)).result()
    launch.issue_all([add_one(z, y)], Stream.from_pointer(consumer))
    Stream.from_pointer(consumer).synchronize()
    assert (z.numpy()[0], y.numpy()[0]) == ((2, 1) if is_ordered else (1, 0))
    Stream.from_pointer(LEGACY_STREAM).synchronize()  # the work of a thread that has ended still runs
    assert y.numpy()[0] == 1
