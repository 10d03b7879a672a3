"""No number in a feed makes a kernel touch memory outside its tensors. The emulator checks every access."""

import contextlib

import numpy as np
import pytest

import onnx_gpu
from onnx_gpu import DeviceTensor, Fail, InvalidArgument, OutOfMemory
from tests.properties.damage_seeds import indexing_seeds
from tests.support import CUDA, node_model, open_session, parse_model, random_array

SEEDS = indexing_seeds()
INTEGERS = (-1, 0, 41, 2**31 - 1, -(2**31), 2**32 + 1, 2**63 - 1, -(2**63))
FLOATS = (-1e12, 3e38, np.inf, np.nan)
POSITIONS_IN_FLOATS = {"RoiAlign": "in1", "MaxRoiPool": "in1", "GridSample": "in1", "DeformConv": "in2"}


def hostile_feeds(seed, feed):
    for name, array in feed.items():
        values = INTEGERS if array.dtype.kind in "iu" else FLOATS if POSITIONS_IN_FLOATS.get(seed) == name else ()
        for value in values:
            changed = array.copy()
            changed.flat[-1] = np.array(value).astype(array.dtype)
            yield feed | {name: changed}


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_hostile_numbers_give_a_result_or_an_error_and_the_session_lives_on(emulator, seed):
    content, feed = SEEDS[seed]
    session = open_session(content, CUDA, gpu_mem_limit=64 << 20)
    before = session.run(None, feed)
    for hostile in hostile_feeds(seed, feed):
        with contextlib.suppress(Fail, InvalidArgument, OutOfMemory):
            session.run(None, hostile)
    np.testing.assert_equal(session.run(None, feed), before)


@pytest.mark.parametrize("mode", ["linear", "circular"])
def test_a_cache_that_is_updated_in_place_is_not_overrun(emulator, mode):
    past, update = random_array((2, 2, 8, 16)), random_array((2, 2, 3, 16))
    model, feed = node_model("TensorScatter", [past, update, [0, 0]], opset=24, mode=mode)
    session = open_session(model, CUDA)
    for position in (6, 8, *INTEGERS):
        cache = DeviceTensor.from_numpy(past)
        try:
            session.run(None, feed | {"in0": cache, "in2": np.int64([1, position])}, out={"out0": cache})
        except InvalidArgument:
            assert mode == "linear" and position != 0
        else:
            assert mode == "circular" or position == 0
            np.testing.assert_array_equal(cache.numpy()[0, :, 1:4], update[0])


@pytest.mark.cuda
def test_sizes_whose_product_overflows():
    """The expanded tensor is never stored, so only the arithmetic on positions meets its size."""
    model = parse_model(
        """g (float[3] x, int64[3] shape, int64[2] at) => (y) {
            e = Expand (x, shape)  flat = Reshape (e, all)  y = Gather (flat, at) }""",
        all=[-1],
    )
    session, x = open_session(model, CUDA), np.float32([1, 2, 3])
    for side in 4, 5, 2**16, 2**23, 2**31, 2**32, 2**62, 6:
        feed = {"x": x, "shape": np.int64([side, side, 3]), "at": np.int64([-1, min(3 * side * side - 2, 2**62)])}
        if side < 2**31:
            assert session.run(None, feed)[0].tolist() == [3, 2]
        else:
            with pytest.raises(onnx_gpu.OutOfMemory, match="limit"):
                session.run(None, feed)
