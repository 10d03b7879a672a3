"""`cudaStreamPerThread` is one handle, and another stream in each thread. Each thread here ends before the next begins,
so all of them have one `get_ident`."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import onnx_gpu
from onnx_gpu import DeviceTensor, InvalidArgument, Stream
from onnx_gpu.device.stream import PER_THREAD_STREAM
from tests.device.lifetimes import failing_work, layer, layer_feed
from tests.support import CPU, CUDA, assert_same, open_session, parse_model

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("idle_device")]

X = np.float32([1, 2, 3])


def in_a_thread(call, *arguments, **options):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call, *arguments, **options).result()


def negation(**options):
    return open_session(parse_model("g (float[3] x) => (y) { y = Neg (x) }"), CUDA, **options)


def queue(session, x, stream, **options):
    return in_a_thread(session.run, None, {"x": x}, device_outputs=True, stream=stream, **options)[0]


def unordered_read(tensor):
    """As another library would: it knows the address, and nothing of who writes there."""
    return DeviceTensor.from_pointer(tensor.ptr, tensor.shape, tensor.dtype).numpy()


@pytest.fixture(params=["one wrapper", "a wrapper each"])
def per_thread(request):
    shared = Stream.from_pointer(PER_THREAD_STREAM)
    return lambda: shared if request.param == "one wrapper" else Stream.from_pointer(PER_THREAD_STREAM)


def test_a_reader_follows_a_writer_in_another_thread(per_thread):
    uploaded = in_a_thread(DeviceTensor.from_numpy, X, stream=per_thread())
    negated = queue(negation(), uploaded, per_thread())
    assert_same(in_a_thread(negated.copy, stream=per_thread()).numpy(), -X)


def test_a_writer_follows_the_readers_in_all_other_threads(per_thread):
    tensor = DeviceTensor.from_numpy(X)
    copies = [in_a_thread(tensor.copy, stream=per_thread()) for _ in range(2)]
    assert_same(queue(negation(), X, per_thread(), out={"y": tensor}).numpy(), -X)
    assert_same([each.numpy() for each in copies], [X, X])


def test_memory_is_not_reused_under_the_first_of_two_threads(per_thread):
    tensor = DeviceTensor.from_numpy(X)
    first, second = (in_a_thread(tensor.copy, stream=per_thread()) for _ in range(2))
    second.numpy()
    del tensor
    _successor = DeviceTensor.from_numpy(-X)
    assert_same(first.numpy(), X)


def test_runs_that_share_a_slab_take_turns(emulator, per_thread):
    session, feeds = open_session(layer(), CUDA), [layer_feed(6, seed) for seed in range(2)]
    session.run(None, feeds[0])
    first, second = (queue(session, feed["x"], per_thread()) for feed in feeds)
    second.numpy()
    assert_same([unordered_read(first)], open_session(layer(), CPU).run(None, feeds[0]))


@pytest.mark.parametrize("wait", [Stream.synchronize, lambda stream: stream.record().synchronize()])
def test_one_thread_waits_for_what_others_queued_through_the_wrapper(wait):
    stream = Stream.from_pointer(PER_THREAD_STREAM)
    results = [queue(negation(), X + number, stream) for number in range(2)]
    in_a_thread(failing_work, stream, lambda: InvalidArgument("index 9 is out of range"))
    with pytest.raises(InvalidArgument, match="index 9"):
        wait(stream)
    assert_same(list(map(unordered_read, results)), [-X, -X - 1])
    wait(stream)


def test_threads_with_nothing_in_common_do_not_wait_for_each_other(emulator):
    session, launches = negation(), emulator.launches
    result = queue(session, X, Stream.from_pointer(PER_THREAD_STREAM))
    in_a_thread(Stream.from_pointer(PER_THREAD_STREAM).synchronize)
    assert emulator.launches == launches
    assert_same(result.numpy(), -X)


def test_a_consumer_through_dlpack_follows_a_writer_in_another_thread():
    result = queue(negation(), X, Stream.from_pointer(PER_THREAD_STREAM))
    result.__dlpack__(stream=PER_THREAD_STREAM)
    Stream.from_pointer(PER_THREAD_STREAM).synchronize()
    assert_same(unordered_read(result), -X)


def test_it_can_be_a_sessions_own_stream():
    session = negation(user_compute_stream=PER_THREAD_STREAM)
    uploaded = in_a_thread(DeviceTensor.from_numpy, X, stream=Stream.from_pointer(PER_THREAD_STREAM))
    assert_same(in_a_thread(session.run, None, {"x": uploaded}), [-X])


def test_a_profile_has_a_track_for_each_thread(tmp_path):
    options, stream = onnx_gpu.SessionOptions(), Stream.from_pointer(PER_THREAD_STREAM)
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = onnx_gpu.InferenceSession(layer(), options, [CUDA])
    for _ in range(2):
        queue(session, layer_feed(6)["x"], stream)
    events = json.loads(Path(session.end_profiling()).read_text())
    assert len({event["tid"] for event in events if event["cat"] == "Kernel"}) == 2
