"""Arrays, device tensors, targets and streams all run by a prepared call, which reuses what it can."""

import itertools

import numpy as np
import pytest

from benchmarks.host.measurements import python_calls
from onnx_gpu import DeviceTensor, InvalidArgument, Stream, get_arena
from onnx_gpu.device.device import get_device
from tests.cuda.small_models import VOCABULARY, encoder, encoder_feed
from tests.emulator import install
from tests.support import CPU, CUDA, assert_same, open_session, parse_model, random_array

pytestmark = pytest.mark.cuda

THREE_OUTPUTS = parse_model(
    "g (float[n] x, float[n] y) => (minus, size, sum) { sum = Add (y, x)  size = Shape (x)  minus = Neg (y) }"
)


def on_device(feed):
    return {name: DeviceTensor.from_numpy(array) for name, array in feed.items()}


def on_host(results):
    return [each.numpy() if isinstance(each, DeviceTensor) else each for each in results]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_one_session_serves_every_choice_of_outputs_and_places_in_turn(precision):
    session, oracle = open_session(THREE_OUTPUTS, CUDA, precision=precision), open_session(THREE_OUTPUTS, CPU)
    choices = [names for count in (1, 2, 3) for names in itertools.permutations(["minus", "size", "sum"], count)]
    cases = itertools.product(choices, [(), ["x"], ["x", "y"]], [False, True], range(3), [None, Stream()])
    for seed, (names, moved, device_outputs, targeted, stream) in enumerate(cases):
        feed = {"x": np.float32([seed, 1, 2]), "y": np.float32([3, 4, -seed / 2])}
        want = oracle.run(names, feed)
        empty = [DeviceTensor.empty(each.shape, each.dtype) for each in want[:targeted]]
        out = dict(zip(names, empty, strict=False))
        given = feed | on_device({name: feed[name] for name in moved})
        results = session.run(names, given, device_outputs=device_outputs, stream=stream, out=out)
        for name, result in zip(names, results, strict=True):
            assert result is out[name] if name in out else isinstance(result, DeviceTensor) == device_outputs
        assert_same(on_host(results), want)


def test_a_queued_run_into_targets_allocates_nothing():
    session, stream, feed = open_session(encoder(), CUDA), Stream(), on_device(encoder_feed(2, 5))
    out = {session.get_outputs()[0].name: session.run(None, feed, device_outputs=True)[0]}

    def allocations_after_five_runs():
        for _ in range(5):
            session.run(None, feed, stream=stream, out=out)
            stream.synchronize()
        return get_arena().stats().allocations, get_device().pinned_arena.stats().allocations

    assert allocations_after_five_runs() == allocations_after_five_runs()


def test_an_output_that_nobody_wants_gets_no_tensor():
    session, feed = open_session(THREE_OUTPUTS, CUDA), on_device({"x": random_array((4,)), "y": random_array((4,))})
    session.run(["sum"], feed, device_outputs=True)
    before = get_arena().stats().allocations
    session.run(["sum"], feed, device_outputs=True)
    assert get_arena().stats().allocations == before + 1


def test_a_fault_stays_with_its_run_when_later_ones_reuse_its_pinned_block():
    session, stream = open_session(encoder(), CUDA), Stream()
    good, bad = encoder_feed(2, 5), encoder_feed(2, 5)
    bad["ids"][1, 3] = VOCABULARY
    want = open_session(encoder(), CPU).run(None, good)
    for _ in range(3):
        (before,) = session.run(None, on_device(good), device_outputs=True, stream=stream)
        (failed,) = session.run(None, on_device(bad), device_outputs=True, stream=stream)
        with pytest.raises(InvalidArgument, match="out of range"):
            stream.synchronize()
        after = [session.run(None, on_device(good), device_outputs=True, stream=stream)[0] for _ in range(3)]
        assert_same(on_host([before, *after]), want * 4, atol=1e-5)
        with pytest.raises(InvalidArgument, match="out of range"):
            failed.numpy()


def test_queued_runs_whose_results_are_dropped_take_turns_with_one_block(emulator):
    session, stream, x = open_session(THREE_OUTPUTS, CUDA), Stream(), random_array((4,))
    feed, kept, addresses = on_device({"x": x, "y": x}), [], set()
    for _ in range(10):
        (result,) = session.run(["sum"], feed, device_outputs=True, stream=stream)
        addresses.add(result.ptr)
        kept.append(result.copy(stream=stream))
        del result
    assert len(addresses) == 1
    assert_same(on_host(kept), [x + x] * 10)


def test_a_dropped_result_that_another_stream_has_yet_to_read_is_left_alone():
    session, stream, other, x = open_session(THREE_OUTPUTS, CUDA), Stream(), Stream(), random_array((4,))
    feeds = [on_device({"x": x, "y": x * scale}) for scale in range(4)]
    copies = [session.run(["sum"], feed, device_outputs=True, stream=stream)[0].copy(stream=other) for feed in feeds]
    stream.synchronize()
    assert_same(on_host(copies), [x + x * scale for scale in range(4)])


def test_a_run_that_differs_from_the_last_only_in_where_its_tensors_lie():
    session, x = open_session(THREE_OUTPUTS, CUDA), random_array((16,))
    for start, target_start in itertools.product([0, 1, 4], [8, 0, 2, 4]):
        memory = DeviceTensor.from_numpy(x)
        given, target = (memory.view([8], byte_offset=4 * at) for at in (start, target_start))
        session.run(["sum"], {"x": given, "y": given}, out={"sum": target})
        assert_same(target.numpy(), 2 * x[start : start + 8])


def test_a_feed_or_target_is_refused_though_the_last_one_was_right():
    session, right = open_session(THREE_OUTPUTS, CUDA), on_device({"x": random_array((4,)), "y": random_array((4,))})
    target = DeviceTensor.empty([4], np.float32)
    for feed, out, problem in [
        (right | {"y": right["y"].view([4], np.int32)}, {"sum": target}, "element type"),
        (right | {"y": right["y"].view([2, 2])}, {"sum": target}, "rank"),
        (right, {"sum": target.view([4], np.int32)}, "element type"),
        (right, {"sum": target.view([2])}, "shape"),
        (right, {"minus": target}, "not among"),
    ]:
        session.run(["sum"], right, out={"sum": target})
        with pytest.raises(InvalidArgument, match=problem):
            session.run(["sum"], feed, out=out)


def test_feeds_that_take_turns_each_get_their_own_call():
    session, stream, x = open_session(THREE_OUTPUTS, CUDA), Stream(), random_array((9,))
    memory = DeviceTensor.from_numpy(x)
    feeds = [(x[:4], x[:4]), (x, x), (memory, x), (memory.view([4]), x[:4]), (memory.view([4], byte_offset=4), x[1:5])]
    for (given, same), name in [*itertools.product(feeds, ["sum", "minus"])] * 3:
        results = session.run([name], {"x": given, "y": given}, device_outputs=True, stream=stream)
        assert_same(on_host(results), [same + same if name == "sum" else -same])


def test_a_queued_replay_makes_at_most_twice_the_python_calls_of_one_with_arrays(emulator):
    install(count_only=True)
    session, stream, feed = open_session(encoder(), CUDA), Stream(), encoder_feed(2, 5)
    tensors, counts = on_device(feed), []
    out = {session.get_outputs()[0].name: session.run(None, feed, device_outputs=True)[0]}
    for run in (
        lambda: session.run(None, feed),
        lambda: session.run(None, tensors, device_outputs=True, stream=stream),
        lambda: session.run(None, tensors, stream=stream, out=out),
    ):
        for _ in range(4):
            run()
            stream.synchronize()
        counts.append(python_calls(run))
    assert counts[0] <= 36 and max(counts[1:]) <= 2 * counts[0]
