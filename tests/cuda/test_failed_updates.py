"""A run that meets a bad index leaves the tensors that it was to update in place as they were."""

import numpy as np
import pytest

import onnx_gpu
from onnx_gpu import DeviceTensor, InvalidArgument, Stream
from tests.support import CPU, CUDA, assert_same, open_session, parse_model, random_array

pytestmark = pytest.mark.cuda

SHAPE = (2, 2, 4, 8)
PAST = random_array(SHAPE)

# Each takes `past`, and is refused for a 4 in `at`.
UPDATES = {
    "tensor_scatter": "present = TensorScatter(past, new, at)",
    "tensor_scatter_of_a_formula": "p = Neg(past)  present = TensorScatter(p, new, at)",
    "scatter_nd": "i = Unsqueeze(at, one)  u = Neg(past)  present = ScatterND(past, i, u)",
    "scatter_elements": "i = Reshape(at, column)  u = Cast<to = 1>(i)  present = ScatterElements<axis = 2>(past, i, u)",
    "looked_up_entry": "e = Gather(table, at)  present = TensorScatter(past, e, zeros)",
    "state": "e = Gather(table, at)  present = Add(past, e)",
    "state_read_by_an_earlier_segment": """total = ReduceSum<keepdims = 0>(past)  big = Greater(total, limit)
        p = If(big) <then_branch = a () => (float[2, 2, 4, 8] x) { x = Abs(past) },
                     else_branch = b () => (float[2, 2, 4, 8] y) { y = Neg(past) }>
        e = Gather(table, at)  present = Add(p, e)""",
    "index_of_an_earlier_segment": """e = Gather(table, at)
        s = Loop(count, , e) <body = b (int64 i, bool go, float[2, 2, 1, 8] x) => (bool on, float[2, 2, 1, 8] y) {
            on = Identity(go)  y = Neg(x) }>
        present = TensorScatter(past, s, zeros)""",
}


def update_model(name):
    return parse_model(
        f"""g (float[2, 2, 4, 8] past, float[2, 2, 1, 8] new, int64[2] at) => (float[2, 2, 4, 8] present)
            {{ {UPDATES[name]} }}""",
        opset=24,
        table=random_array((4, 2, 1, 8)),
        one=np.int64([1]),
        column=np.int64([2, 1, 1, 1]),
        zeros=np.int64([0, 0]),
        limit=np.float32(1e6),
        count=np.int64(2),
    )


def feed_at(*positions):
    return {"past": PAST, "new": random_array((2, 2, 1, 8)), "at": np.int64(positions)}


def shifted_copy(array, elements):
    """A tensor that starts some elements into its allocation, and that allocation."""
    whole = DeviceTensor.from_numpy(np.concatenate([np.zeros(elements, array.dtype), array.ravel()]))
    return DeviceTensor.from_pointer(whole.ptr + elements * array.itemsize, array.shape, array.dtype), whole


@pytest.mark.parametrize("name", UPDATES)
@pytest.mark.parametrize("queued", [False, True], ids=["waiting", "queued"])
@pytest.mark.parametrize("shift", [0, 1], ids=["aligned", "unaligned"])
def test_the_tensor_is_unchanged_and_the_next_step_goes_on_from_it(name, queued, shift):
    session, stream = open_session(update_model(name), CUDA), Stream() if queued else None
    cache, _whole = shifted_copy(PAST, shift)

    def step(*positions):
        session.run(None, feed_at(*positions) | {"past": cache}, stream=stream, out={"present": cache})
        if stream:
            stream.synchronize()

    for _ in range(3):  # the last is replayed
        with pytest.raises(InvalidArgument, match="out of range"):
            step(4, 4)
        assert_same(cache.numpy(), PAST, rtol=0, atol=0)
    step(1, 0)
    assert_same([cache.numpy()], open_session(update_model(name), CPU).run(None, feed_at(1, 0)))


@pytest.mark.parametrize("starts", [(1, 4), (-1, 2), (2**62, 0)])
def test_a_refused_row_is_unchanged_and_another_gains_only_its_own_entry(starts):
    cache = DeviceTensor.from_numpy(PAST)
    with pytest.raises(InvalidArgument, match="TensorScatter"):
        open_session(update_model("tensor_scatter"), CUDA).run(
            None, feed_at(*starts) | {"past": cache}, out={"present": cache}
        )
    untouched = np.broadcast_to(np.arange(4)[:, None] != np.reshape(starts, (2, 1, 1, 1)), SHAPE)
    assert_same(cache.numpy()[untouched], PAST[untouched], rtol=0, atol=0)


def test_a_cache_that_is_bound_by_its_address():
    session, cache = (
        open_session(update_model("tensor_scatter"), CUDA),
        onnx_gpu.OrtValue.ortvalue_from_numpy(PAST, "cuda", 0),
    )
    binding = session.io_binding()
    binding.bind_input("past", "cuda", 0, np.float32, SHAPE, cache.data_ptr())
    binding.bind_output("present", "cuda", 0, np.float32, SHAPE, cache.data_ptr())
    for name in ("new", "at"):
        binding.bind_cpu_input(name, feed_at(4, 4)[name])
    with pytest.raises(InvalidArgument, match="TensorScatter"):
        session.run_with_iobinding(binding)
    assert_same(cache.numpy(), PAST, rtol=0, atol=0)


def test_reading_the_cache_tells_of_a_failure_that_nobody_has_heard_of():
    session, cache = open_session(update_model("tensor_scatter"), CUDA), DeviceTensor.from_numpy(PAST)
    session.run(None, feed_at(4, 4) | {"past": cache}, stream=Stream(), out={"present": cache})
    with pytest.raises(InvalidArgument, match="TensorScatter"):
        cache.numpy()
    assert_same(cache.numpy(), PAST, rtol=0, atol=0)


def test_a_target_that_overlaps_a_part_of_an_input():
    whole = DeviceTensor.from_numpy(np.concatenate([PAST, PAST]))
    past, target = (DeviceTensor.from_pointer(whole.ptr + start, SHAPE, np.float32) for start in (0, 64))
    with pytest.raises(InvalidArgument, match="Gather"):
        open_session(update_model("state"), CUDA).run(None, feed_at(4, 4) | {"past": past}, out={"present": target})
    assert_same(past.numpy(), PAST, rtol=0, atol=0)


def test_group_query_attention_past_the_end_of_its_buffer():
    model = parse_model(
        """g (float[2, 1, 32] q, float[2, 1, 16] k, float[2, 2, 4, 8] past_k, float[2, 2, 4, 8] past_v, int32[2] last,
              int32 total) => (y, present_k, present_v) {
            y, present_k, present_v = com.microsoft.GroupQueryAttention
                <num_heads = 4, kv_num_heads = 2> (q, k, k, past_k, past_v, last, total) }"""
    )
    keys, values = DeviceTensor.from_numpy(PAST), DeviceTensor.from_numpy(PAST)
    feed = {
        "q": random_array((2, 1, 32)),
        "k": random_array((2, 1, 16)),
        "last": np.int32([4, 4]),
        "total": np.int32(4),
    }
    with pytest.raises(InvalidArgument, match="out of range"):
        open_session(model, CUDA).run(
            None, feed | {"past_k": keys, "past_v": values}, out={"present_k": keys, "present_v": values}
        )
    assert_same([keys.numpy(), values.numpy()], [PAST, PAST], rtol=0, atol=0)


def test_a_cache_of_one_slot():
    model = parse_model(
        """g (float[2, 1, 8] past, float[2, 1, 8] new, int64[2] at) => (present) {
            present = TensorScatter(past, new, at)
        }""",
        opset=24,
    )
    cache = DeviceTensor.from_numpy(before := random_array((2, 1, 8)))
    with pytest.raises(InvalidArgument, match="TensorScatter"):
        open_session(model, CUDA).run(
            None, {"past": cache, "new": -before, "at": np.int64([0, 1])}, out={"present": cache}
        )
    assert_same(cache.numpy(), before, rtol=0, atol=0)


def test_steps_that_are_queued_behind_the_one_that_fails():
    model = parse_model(
        """g (float[2, 2, 4, 8] past, float[2, 2, 1, 8] new, int64[2] at) => (present, next) {
            present = TensorScatter(past, new, at)  after = Add(at, one)  next = Mod(after, five)
        }""",
        opset=24,
        one=np.int64(1),
        five=np.int64(5),
    )
    session, stream, cache = open_session(model, CUDA), Stream(), DeviceTensor.from_numpy(PAST)
    feed = feed_at(3, 3) | {"past": cache}
    with pytest.raises(InvalidArgument, match="TensorScatter"):
        for _ in range(3):  # at 3, past the end, and at 0
            _, feed["at"] = session.run(None, feed, stream=stream, device_outputs=True, out={"present": cache})
        stream.synchronize()
    assert_same(cache.numpy(), np.concatenate([PAST[:, :, :3], feed["new"]], axis=2), rtol=0, atol=0)


def test_one_value_that_is_written_to_two_states():
    model = parse_model(
        """g (float[2, 2, 4, 8] a, float[2, 2, 4, 8] b, int64[2] at) => (p, q) {
            e = Gather(table, at)  s = Add(a, b)  p = Add(s, e)  q = Identity(p)
        }""",
        table=random_array((4, 2, 1, 8)),
    )
    a, b, stream = DeviceTensor.from_numpy(PAST), DeviceTensor.from_numpy(-PAST), Stream()
    with pytest.raises(InvalidArgument, match="Gather"):
        open_session(model, CUDA).run(
            None, {"a": a, "b": b, "at": np.int64([4, 4])}, stream=stream, out={"p": a, "q": b}
        )
        stream.synchronize()
    assert_same([a.numpy(), b.numpy()], [PAST, -PAST], rtol=0, atol=0)
