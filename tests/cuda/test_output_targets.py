"""`run(out=...)`: results in the caller's own tensors, whatever those overlap."""

import numpy as np
import pytest

from onnx_gpu import DeviceTensor, InvalidArgument, Stream
from tests.cuda.small_models import launch_names
from tests.support import CPU, CUDA, assert_same, open_session, parse_model, random_array

pytestmark = pytest.mark.cuda

N = 2048
BACKWARDS = {"last": [-1], "before": [-N - 1], "axis": [0]}
REVERSED = "Slice (x, last, before, axis, last)"


def session_of(nodes, outputs="y", **constants):
    return open_session(parse_model(f"g (float[{N}] x) => ({outputs}) {{ {nodes} }}", **BACKWARDS, **constants), CUDA)


def empty(size=N, dtype=np.float32):
    return DeviceTensor.empty([size], dtype)


def test_named_outputs_go_to_their_tensors_and_the_others_to_the_host(emulator):
    session, target = session_of("y = Neg (x)  z = Abs (x)", "y, z"), empty()
    for seed in range(3):
        x, launches = random_array((N,), seed=seed), emulator.launches
        y, z = session.run(None, {"x": x}, out={"y": target})
        assert y is target
        assert_same([y.numpy(), z], [-x, abs(x)])
        assert emulator.launches - launches == len(launch_names(session))  # so nothing was copied


@pytest.mark.parametrize("shift", [0, 4, 1, -N // 2], ids=["the same", "shifted", "unaligned", "half"])
def test_a_target_may_overlap_an_input(shift):
    session = session_of(f"y = {REVERSED}")
    for seed in range(3):
        whole = random_array((3 * N,), seed=seed)
        memory = DeviceTensor.from_numpy(whole)
        x, y = (memory.view([N], byte_offset=4 * start) for start in (N, N + shift))
        session.run(None, {"x": x}, out={"y": y})
        whole[N + shift : 2 * N + shift] = whole[N : 2 * N][::-1].copy()
        assert_same(memory.numpy(), whole)


def test_an_input_is_not_overwritten_while_a_later_segment_needs_it():
    session, x = (
        session_of("y = Neg (x)  big = Greater (y, one)  z = Compress (x, big)", "y, z", one=np.float32(1)),
        random_array((N,)),
    )
    tensor = DeviceTensor.from_numpy(x)
    y, z = session.run(None, {"x": tensor}, out={"y": tensor})
    assert_same([y.numpy(), z], [-x, x[-x > 1]])


def test_an_input_that_is_also_an_output_is_returned_as_it_came():
    session, x = session_of("y = Neg (x)", "y, x"), random_array((N,))
    tensor, other = DeviceTensor.from_numpy(x), empty()
    session.run(None, {"x": tensor}, out={"y": tensor, "x": other})
    assert_same([tensor.numpy(), other.numpy()], [-x, x])


def test_outputs_that_the_host_knows_reach_their_targets_too():
    session, targets = session_of("y = Shape (x)  z = Identity (last)", "y, z"), {n: empty(1, np.int64) for n in "yz"}
    session.run(None, {"x": random_array((N,))}, out=targets)
    assert [each.numpy().item() for each in targets.values()] == [N, -1]


def test_a_target_is_not_written_before_another_stream_has_read_it():
    session, first, second = session_of("y = Neg (x)"), random_array((N,)), random_array((N,), seed=1)
    tensor, reader, writer = DeviceTensor.from_numpy(first), Stream(), Stream()
    copy = tensor.copy(stream=reader)
    session.run(None, {"x": second}, stream=writer, out={"y": tensor})
    writer.synchronize()
    assert_same([copy.numpy(), tensor.numpy()], [first, -second])


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (lambda: {"y": empty(N - 1)}, r"out\['y'\] has shape \[2047\], but the output has shape \[2048\]"),
        (lambda: {"y": empty(dtype=np.int32)}, r"out\['y'\] has element type int32, but the output is tensor\(float\)"),
        (lambda: {"y": np.empty(N, np.float32)}, "must be a tensor on a GPU, not a ndarray on the host"),
        (lambda: {"y": empty().view([N - 1], byte_offset=4)}, r"has shape \[2047\]"),
        (lambda: {"q": empty()}, "'q', which is not among this run's outputs"),
        (lambda: dict.fromkeys("yz", empty()), r"out\['y'\] and out\['z'\] overlap"),
    ],
)
def test_a_wrong_target_is_refused_before_anything_is_launched(emulator, out, message):
    session, submissions = session_of("y = Neg (x)  z = Abs (x)", "y, z"), emulator.submissions
    with pytest.raises(InvalidArgument, match=message):
        session.run(None, {"x": random_array((N,))}, out=out())
    assert emulator.submissions == submissions


def test_a_session_on_the_cpu_has_no_targets():
    session = open_session(parse_model("g (float[4] x) => (y) { y = Neg (x) }"), CPU)
    with pytest.raises(InvalidArgument, match="need a session on a GPU"):
        session.run(None, {"x": random_array((4,))}, out={"y": empty(4)})


def test_a_bound_host_buffer_that_is_too_small_is_refused_before_anything_is_launched(emulator):
    session = open_session(parse_model("g (float[n] x) => (float[n] y) { y = Neg (x) }"), CUDA)
    binding, small, submissions = session.io_binding(), np.zeros(3, np.float32), emulator.submissions
    binding.bind_cpu_input("x", random_array((4,)))
    binding.bind_output("y", "cpu", 0, small.dtype, small.shape, small.ctypes.data)
    with pytest.raises(InvalidArgument, match=r"has shape \[3\], but the output has shape \[4\]"):
        session.run_with_iobinding(binding)
    assert emulator.submissions == submissions
