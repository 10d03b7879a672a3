"""Map kernels whose input and output are contiguous along different axes."""

import re

import numpy as np
import pytest

from onnx_gpu.device import nvrtc
from tests.cuda.node_runs import assert_like_cpu
from tests.support import CPU, CUDA, assert_same, node_model, open_session, parse_model, random_array

pytestmark = pytest.mark.cuda

TO_CHANNELS_LAST, TO_CHANNELS_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


@pytest.mark.parametrize(
    ("shapes", "order", "dtype"),
    [
        ([(2, 37, 5, 7)], TO_CHANNELS_LAST, np.float32),
        ([(2, 7, 7, 40)], TO_CHANNELS_FIRST, np.float16),
        ([(2, 3, 18, 14)], TO_CHANNELS_LAST, np.uint8),
        ([(72, 44)], [1, 0], np.int64),
        ([(3, 10, 6, 12)], [3, 1, 0, 2], np.float32),
        ([(2, 5, 3, 4), (1, 33, 2, 9), (3, 2, 35, 2)], TO_CHANNELS_LAST, np.float32),
        ([(260, 256), (260, 258), (258, 260), (5, 3)], [1, 0], np.float32),
    ],
)
def test_sizes_that_tiles_do_not_divide(shapes, order, dtype):
    assert_like_cpu("Transpose", *([random_array(shape, dtype)] for shape in shapes), perm=order, rtol=0, atol=0)


def test_a_tiled_kernel_still_slices_pads_broadcasts_and_keeps_a_shared_value():
    model = parse_model(
        """g (float[2, 24, 41] x, float[2, 42, 24] r) => (y, z) {
            s = Slice (x, one, end, two)  t = Transpose <perm = [0, 2, 1]> (s)  p = Pad (t, pads)
            m = Mul (p, gain)  e = Erf (m)  y = Add (e, r)  z = ReduceMax (e)
        }""",
        one=[1],
        two=[2],
        end=[41],
        pads=[0, 1, 0, 0, 1, 0],
        gain=random_array((24,)),
    )
    feed = {"x": random_array((2, 24, 41)), "r": random_array((2, 42, 24))}
    assert_same(open_session(model, CUDA).run(None, feed), open_session(model, CPU).run(None, feed))


@pytest.mark.parametrize(
    ("shape", "order", "dtype", "dynamic"),
    [
        ((2, 24, 6, 6), TO_CHANNELS_LAST, np.float32, False),
        ((2, 4, 6, 40), TO_CHANNELS_FIRST, np.float16, False),
        ((2, 14, 14, 3), TO_CHANNELS_FIRST, np.float32, False),
        ((2, 3, 14, 14), TO_CHANNELS_LAST, np.float32, False),
        ((2, 12, 8, 16), [0, 2, 1, 3], np.float32, False),  # no tile, as its rows stay whole
        ((260, 264), [1, 0], np.float32, True),
    ],
)
def test_both_sides_are_accessed_sixteen_bytes_at_a_time(shape, order, dtype, dynamic):
    model, feed = node_model("Transpose", [random_array(shape, dtype)], perm=order, dynamic=dynamic)
    session = open_session(model, CUDA)
    assert_same(session.run(None, feed), [feed["in0"].transpose(order)], rtol=0, atol=0)
    (source,) = session._executor.stages[0].compiled._statistics.kernels
    ptx = nvrtc.compile_ptx(source.text, ["--gpu-architecture=compute_90", "--std=c++17"])
    accesses = re.findall(r"^\s*(?:@\S+\s+)?((?:ld|st)\.(?!param|global\.nc\.[ub](?:32|64))\S+)", ptx, re.MULTILINE)
    assert accesses and all(re.search(r"\.v4\.[ubf]32$|\.v2\.[ub]64$", access) for access in accesses), accesses
