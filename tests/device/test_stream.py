import gc
import threading
import weakref

import numpy as np
import pytest

from onnx_gpu.device import driver, transfer
from onnx_gpu.device.stream import Stream, work_on
from onnx_gpu.device.tensor import DeviceTensor
from onnx_gpu.errors import InvalidArgument
from tests.device.lifetimes import failing_work

pytestmark = pytest.mark.cuda


def bad_index() -> InvalidArgument:
    return InvalidArgument("index 9 is out of range")


def test_wait_orders_two_streams():
    tensor, producer, consumer = DeviceTensor.empty([4], np.int64), Stream(), Stream()
    transfer.upload(tensor.ptr, np.arange(4), producer)
    consumer.wait(producer.record())
    assert tensor.numpy(stream=consumer).tolist() == [0, 1, 2, 3]


def test_an_event_outlives_its_stream():
    tensor, stream = DeviceTensor.empty([4], np.int64), Stream()
    transfer.upload(tensor.ptr, np.arange(4), stream)
    event = stream.record()
    del stream
    event.synchronize()
    assert event.done
    assert tensor.numpy().tolist() == [0, 1, 2, 3]


def test_timing():
    stream = Stream()
    start = stream.record(timing=True)
    DeviceTensor.from_numpy(np.zeros(1 << 20), stream=stream)
    assert start.elapsed_ms(stream.record(timing=True)) > 0
    with pytest.raises(InvalidArgument, match="timing=True"):
        start.elapsed_ms(stream.record())


def test_a_stream_is_destroyed_by_its_owner_alone(monkeypatch):
    destroyed, destroy = [], driver.destroy_stream
    monkeypatch.setattr(driver, "destroy_stream", lambda ptr: destroyed.append(ptr) or destroy(ptr))
    owner = Stream()
    ptr = owner.ptr
    Stream.from_pointer(ptr).synchronize()
    gc.collect()
    assert destroyed == []
    del owner
    assert destroyed == [ptr]


@pytest.mark.parametrize("waits_on", ["stream", "event"])
def test_a_fault_is_raised_once_by_the_next_wait(waits_on):
    stream = Stream()
    failing_work(stream, bad_index)
    with pytest.raises(InvalidArgument, match="index 9"):
        (stream if waits_on == "stream" else stream.record()).synchronize()
    stream.synchronize()


def test_a_fault_that_a_reader_has_seen_is_not_raised_by_the_stream():
    stream = Stream()
    with pytest.raises(InvalidArgument, match="index 9"):
        failing_work(stream, bad_index).wait()
    stream.synchronize()


def test_no_thread_is_still_reading_an_error_record_when_another_has_finished_with_it():
    """The record's memory then serves another run."""
    is_reading, may_end, reads = threading.Event(), threading.Event(), []

    def read_fault():
        reads.append(None)
        if len(reads) == 1:
            is_reading.set()
            may_end.wait()

    work = failing_work(Stream(), read_fault)
    first, second = threading.Thread(target=work.finish), threading.Thread(target=work.finish)
    first.start()
    is_reading.wait()
    second.start()
    second.join(0.2)
    overtook = not second.is_alive()
    may_end.set()
    first.join()
    second.join()
    assert (overtook, len(reads)) == (False, 1)


def test_work_keeps_things_alive_until_it_has_run():
    stream, kept = Stream(), np.zeros(3)
    watcher = weakref.ref(kept)
    work_on(stream, keep_alive=kept)
    del kept
    assert watcher() is not None
    stream.synchronize()
    assert watcher() is None
