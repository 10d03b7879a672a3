"""Graph replay, device tensors and streams."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import onnx_gpu
from onnx_gpu import DeviceTensor, InvalidArgument, OutOfMemory, Stream
from onnx_gpu.device.device import get_device
from tests.cuda.small_models import VOCABULARY, cuda_part, encoder, encoder_feed, image_feed, residual_network
from tests.emulator import install
from tests.support import CPU, CUDA, assert_same, open_session, parse_model, random_array

pytestmark = pytest.mark.cuda

AFFINE = parse_model(
    "affine (float[rows, 8] x) => (y, z) { y = Tanh (x)  p = MatMul (y, w)  z = Add (p, x) }",
    w=random_array((8, 8)),
)


def on_device(feed, stream=None):
    return {name: DeviceTensor.from_numpy(array, stream=stream) for name, array in feed.items()}


def assert_right(model, feed, results):
    results = [each.numpy() if isinstance(each, DeviceTensor) else each for each in results]
    assert_same(results, open_session(model, CPU).run(None, feed), atol=1e-5)


@pytest.mark.parametrize("count_only", [False, True])
def test_from_the_third_run_a_run_is_one_submission(emulator, count_only):
    install(count_only=count_only)
    session, feed = open_session(encoder(), CUDA), encoder_feed(2, 9)
    session.run(None, feed)
    session.run(None, feed)
    submissions, launches = emulator.submissions, emulator.launches
    session.run(None, feed)
    assert emulator.submissions - submissions == 1
    assert emulator.launches - launches == len(cuda_part(session)["launches"])


def test_shapes_that_alternate_are_each_captured_once():
    session = open_session(encoder(), CUDA)
    for seed, length in enumerate([12, 5, 12, 5, 12, 5, 12]):
        feed = encoder_feed(2, length, seed)
        assert_right(encoder(), feed, session.run(None, feed))
    assert cuda_part(session)["captures"] == 2


def test_a_shape_seen_once_is_not_captured_and_graphs_can_be_turned_off():
    once, off = open_session(AFFINE, CUDA), open_session(AFFINE, CUDA, enable_cuda_graph="0")
    for rows in 1, 2, 3:
        once.run(None, {"x": random_array((rows, 8))})
        off.run(None, {"x": random_array((2, 8))})
    assert cuda_part(once)["captures"] == cuda_part(off)["captures"] == 0


def test_a_graph_is_dropped_when_its_slab_moves():
    session = open_session(AFFINE, CUDA)
    for seed, rows in enumerate([3, 3, 3, 5000, 3, 3]):
        feed = {"x": random_array((rows, 8), seed=seed)}
        assert_right(AFFINE, feed, session.run(None, feed))
    assert cuda_part(session)["captures"] == 2


def test_replays_with_fresh_buffers_are_right_and_leave_earlier_outputs_alone():
    session, kept = open_session(AFFINE, CUDA), []
    for seed, offset in enumerate([0, 0, 0, 4, 0, 4, 4, 16]):
        x = random_array((6, 8), seed=seed)
        padded = DeviceTensor.from_numpy(np.concatenate([np.zeros(offset // 4, np.float32), x.ravel()]))
        feed = {"x": padded.view(x.shape, byte_offset=offset)}
        kept.append((x, session.run(None, feed, device_outputs=True)))
    assert cuda_part(session)["captures"] == 2  # one for aligned addresses, and one for the others
    for x, results in kept:
        assert all(isinstance(each, DeviceTensor) for each in results)
        assert_right(AFFINE, {"x": x}, results)


def test_one_graph_serves_host_and_device_tensors_alike():
    session = open_session(AFFINE, CUDA)
    for seed, (device_in, device_out) in enumerate([(0, 0), (0, 0), (1, 0), (0, 1), (1, 1), (0, 0)]):
        feed = {"x": random_array((4, 8), seed=seed)}
        assert_right(AFFINE, feed, session.run(None, on_device(feed) if device_in else feed, device_outputs=device_out))
    assert cuda_part(session)["captures"] == 1


@pytest.mark.parametrize("device_inputs", [False, True])
def test_fifty_queued_runs_each_get_their_own_answer(device_inputs):
    session, stream, queued = open_session(encoder(), CUDA), Stream(), []
    for seed in range(50):
        feed = encoder_feed(2, 5 + seed % 2, seed)
        given = on_device(feed, stream) if device_inputs else {name: array.copy() for name, array in feed.items()}
        queued.append((feed, session.run(None, given, device_outputs=True, stream=stream)))
        if not device_inputs:
            given["ids"][:] = 0  # the caller may reuse an array at once
    stream.synchronize()
    oracle = open_session(encoder(), CPU)
    for feed, (result,) in queued:
        assert_same([result.numpy()], oracle.run(None, feed), atol=1e-5)


def test_a_run_on_the_callers_stream_does_not_wait(emulator):
    session, stream, feed = open_session(AFFINE, CUDA), Stream(), {"x": random_array((4, 8))}
    session.run(None, feed)
    executed = emulator.launches
    results = [session.run(None, feed, device_outputs=True, stream=stream) for _ in range(50)]
    assert emulator.launches == executed
    assert_right(AFFINE, feed, results[-1])


def test_runs_on_different_streams_are_ordered_by_their_tensors_and_their_slab():
    session, streams = open_session(AFFINE, CUDA), [Stream(), Stream(), Stream()]
    oracle, x = open_session(AFFINE, CPU), random_array((4, 8))
    tensor = DeviceTensor.from_numpy(x, stream=streams[2])
    for step in range(6):
        (tensor,) = session.run(["z"], {"x": tensor}, device_outputs=True, stream=streams[step % 2])
        (x,) = oracle.run(["z"], {"x": x})
    assert_same(tensor.numpy(), x, rtol=1e-3, atol=1e-3)


def test_queued_work_outlives_its_session_its_stream_and_its_inputs():
    x = random_array((4, 8))
    results = open_session(AFFINE, CUDA).run(None, on_device({"x": x}), device_outputs=True, stream=Stream())
    gc.collect()
    _reusing_whatever_was_freed = [DeviceTensor.from_numpy(np.full(64, np.nan, np.float32)) for _ in range(8)]
    assert_right(AFFINE, {"x": x}, results)


def test_the_owner_of_a_pointer_lives_until_the_run_has_read_it(emulator):
    session, stream = open_session(AFFINE, CUDA), Stream()
    owner = DeviceTensor.from_numpy(random_array((4, 8)))
    alive = weakref.ref(owner)
    feed = {"x": DeviceTensor.from_pointer(owner.ptr, owner.shape, owner.dtype, owner=owner)}
    session.run(None, feed, device_outputs=True, stream=stream)
    del owner, feed
    assert alive() is not None
    stream.synchronize()
    assert alive() is None


def test_outputs_that_are_inputs_constants_or_each_other_are_fresh_device_tensors():
    model = parse_model(
        "g (float[2] x) => (float[2] x, float[2] c, float[2] y, float[2] z) { y = Neg (x)  z = Identity (y) }",
        c=np.float32([5, 6]),
    )
    x = DeviceTensor.from_numpy(np.float32([1, 2]))
    results = open_session(model, CUDA).run(None, {"x": x}, device_outputs=True)
    assert [each.numpy().tolist() for each in results] == [[1, 2], [5, 6], [-1, -2], [-1, -2]]
    assert len({each.ptr for each in [x, *results]}) == 5


def bad_feed():
    feed = encoder_feed(2, 5)
    feed["ids"][1, 3] = VOCABULARY
    return feed


BAD_INDEX = rf"\(Gather\) with input shapes \[50, 32\], \[2, 5\]: index {VOCABULARY} is out of range \[-50, 49\]"


def test_a_bad_index_fails_its_own_run_and_no_other():
    session, good = open_session(encoder(), CUDA), encoder_feed(2, 5)
    for _ in range(3):  # launched directly, captured, replayed
        with pytest.raises(InvalidArgument, match=BAD_INDEX):
            session.run(None, bad_feed())
    assert_right(encoder(), good, session.run(None, good))
    with pytest.raises(InvalidArgument, match=BAD_INDEX):
        session.run(None, bad_feed(), device_outputs=True)


def test_a_queued_bad_index_is_raised_once_by_the_stream_and_by_every_read():
    session, stream, good = open_session(encoder(), CUDA), Stream(), encoder_feed(2, 5)
    (bad,) = session.run(None, bad_feed(), device_outputs=True, stream=stream)
    after = open_session(encoder(), CUDA).run(None, good, device_outputs=True, stream=stream)
    (derived,) = open_session(parse_model("g (float[a, b, c] x) => (y) { y = Neg (x) }"), CUDA).run(
        None, {"x": bad}, device_outputs=True, stream=stream
    )
    with pytest.raises(InvalidArgument, match=BAD_INDEX):
        stream.synchronize()
    stream.synchronize()
    for tensor in bad, bad, derived:
        with pytest.raises(InvalidArgument, match=BAD_INDEX):
            tensor.numpy()
    assert_right(encoder(), good, after)
    assert_right(encoder(), good, session.run(None, good))


def test_a_run_queued_behind_an_unfinished_bad_one_is_right(emulator):
    """A real GPU may have finished the bad one, and the second call then raises its error."""
    session, stream, good = open_session(encoder(), CUDA), Stream(), encoder_feed(2, 5)
    session.run(None, bad_feed(), device_outputs=True, stream=stream)
    after = session.run(None, good, device_outputs=True, stream=stream)
    with pytest.raises(InvalidArgument, match=BAD_INDEX):
        stream.synchronize()
    assert_right(encoder(), good, after)


def test_a_queued_bad_index_that_nobody_reads_is_raised_by_the_next_call():
    session, stream, other = open_session(encoder(), CUDA), Stream(), Stream()
    session.run(None, bad_feed(), device_outputs=True, stream=stream)
    other.wait(stream.record())
    other.synchronize()
    with pytest.raises(InvalidArgument, match=BAD_INDEX):
        session.run(None, encoder_feed(2, 5))
    session.run(None, encoder_feed(2, 5))


def test_threads_share_a_session_at_mixed_shapes():
    session = open_session(residual_network(), CUDA)
    feeds = [image_feed(1 + seed % 2, 6 + seed % 3, 6, seed=seed) for seed in range(24)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda feed: session.run(None, feed), feeds))
    for feed, result in zip(feeds, results, strict=True):
        assert_right(residual_network(), feed, result)


def settled_stats():
    gc.collect()
    onnx_gpu.get_arena().shrink()
    return onnx_gpu.get_arena().stats()


@pytest.mark.slow
def test_replays_take_no_more_memory_and_a_dropped_session_gives_all_back():
    feed = encoder_feed(2, 9)
    open_session(encoder(), CUDA).run(None, feed)  # the libraries' one-time checks
    before = settled_stats()
    session = open_session(encoder(), CUDA)
    session.run(None, feed)
    warm = settled_stats()
    for _ in range(5):
        session.run(None, feed)
    assert before.in_use_bytes < warm.in_use_bytes == settled_stats().in_use_bytes
    del session
    assert settled_stats().in_use_bytes == before.in_use_bytes


def test_past_its_memory_limit_a_session_says_so_and_still_runs_smaller_inputs():
    model = parse_model("g (float[n] x) => (y) { y = Relu (x) }")
    session = open_session(model, CUDA, gpu_mem_limit=1 << 20)
    with pytest.raises(OutOfMemory, match="gpu_mem_limit allows 1,048,576"):
        session.run(None, {"x": np.zeros(1 << 20, np.float32)})
    assert session.run(None, {"x": np.float32([-1, 1])})[0].tolist() == [0, 1]


@pytest.mark.slow
def test_a_fault_reaches_the_end_of_a_chain_deeper_than_pythons_stack():
    stream = Stream()
    (tensor,) = open_session(encoder(), CUDA).run(None, bad_feed(), device_outputs=True, stream=stream)
    for _ in range(1500):
        tensor = tensor.copy(stream=stream)
    with pytest.raises(InvalidArgument, match=BAD_INDEX):
        tensor.numpy()


@pytest.mark.slow
def test_ever_larger_feeds_do_not_pile_up_memory_and_shrinking_frees_the_pinned_too():
    pinned = get_device().pinned_arena
    session = open_session(parse_model("g (float[n] x) => (y) { y = Gather (x, last) }", last=-1), CUDA)
    settled_stats()
    for megabytes in range(2, 42, 2):
        session.run(None, {"x": np.zeros(megabytes << 18, np.float32)})
    assert pinned.stats().reserved_bytes < 130 << 20  # the sizes add up to 420 MiB
    settled_stats()
    assert pinned.stats().reserved_bytes < 40 << 20


def test_once_lengths_keep_changing_neighbours_share_a_graph(emulator):
    session, oracle = open_session(encoder(), CUDA), open_session(encoder(), CPU, optimize=False)
    for length in (64, 20, 21, 22, 40, 41):
        session.run(None, encoder_feed(1, length))
    for length in (33, 63, 50, 34):
        feed, submissions = encoder_feed(1, length), emulator.submissions
        assert_same(session.run(None, feed), oracle.run(None, feed), atol=1e-5)
        assert emulator.submissions == submissions + 1
    assert cuda_part(session)["captures"] == 1


@pytest.mark.parametrize(
    "nodes",
    [
        "t = Transpose (e)  y = MatMul (t, e)",  # the length is summed over
        "t = Transpose (e)  y = MatMul (e, t)",  # it counts the columns too
        "n = Shape <end = 1> (x)  part = Slice (table, start, n)  p = MatMul (part, w)  y = Add (p, e)",
        "p = MatMul (e, w)  y = ReduceSum (p, start)",
    ],
)
def test_spare_rows_never_reach_a_result(nodes):
    constants = {"w": random_array((8, 8)), "table": random_array((15, 8)), "start": [0]}
    model = parse_model(f"g (float[n, 8] x) => (y) {{ e = Tanh (x)  {nodes} }}", **constants)
    session, oracle = open_session(model, CUDA), open_session(model, CPU, optimize=False)
    for length in (5, 6, 7, 9, 15, 13, 10, 11):
        feed = {"x": random_array((length, 8))}
        assert_same(session.run(None, feed), oracle.run(None, feed), atol=1e-5)
