"""Other libraries' arrays as feeds and targets, and device tensors in other libraries."""

import gc
import threading
import weakref

import ml_dtypes
import numpy as np
import pytest

from onnx_gpu import DeviceTensor, InvalidArgument, Stream, get_arena
from onnx_gpu.device import arena, dlpack, driver
from onnx_gpu.device.device import get_device
from tests.device.other_library import DlpackArray, InterfaceArray, Library, Memory, OldDlpackArray
from tests.support import CPU, CUDA, assert_same, node_model, open_session, parse_model, random_array

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("idle_device")]

X = random_array((4, 6))
each_protocol = pytest.mark.parametrize("kind", [DlpackArray, OldDlpackArray, InterfaceArray])


def negation(provider=CUDA):
    return open_session(parse_model("g (float[N, M] x) => (y) { y = Neg (x) }"), provider)


def identity(example):
    return open_session(node_model("Identity", [example], dynamic=True)[0], CUDA)


def forbid_waiting(monkeypatch):
    for call in ("wait_for_event", "wait_for_stream", "wait_for_device"):
        monkeypatch.setattr(driver, call, lambda *_, call=call: pytest.fail(f"the host called {call}"))


@each_protocol
@pytest.mark.parametrize("provider", [CUDA, CPU])
def test_a_run_follows_the_producer(library, kind, provider):
    session = negation(provider)
    for step in range(3):
        assert_same(session.run(None, {"x": library.array(X + step, kind)}), [-(X + step)])


@each_protocol
@pytest.mark.parametrize("view", [np.asarray, np.transpose])
@pytest.mark.parametrize("stream_ptr", [None, 0, 2], ids=["ours", "null", "per-thread"])
def test_a_queued_run_never_waits_and_keeps_its_input_alive(library, kind, view, stream_ptr, monkeypatch):
    session, stream = negation(), Stream() if stream_ptr is None else Stream.from_pointer(stream_ptr)
    array = library.array(X, kind, view)
    memory = weakref.ref(array.memory)
    with monkeypatch.context() as patch:
        forbid_waiting(patch)
        (y,) = session.run(None, {"x": array}, device_outputs=True, stream=stream)
    del array
    assert memory() is not None
    stream.synchronize()
    assert_same(y.numpy(), -view(X))
    assert memory() is None


@each_protocol
def test_neither_input_nor_target_is_copied(emulator, library, kind):
    session, x, y = negation(), library.array(X, kind), library.array(np.zeros_like(X), kind)
    launches = emulator.launches
    (result,) = session.run(None, {"x": x}, out={"y": y})
    assert result is y
    assert_same(y.read(), -X)  # so the library's own queued write of zeros came first
    assert emulator.launches - launches == 1


def test_one_array_may_be_both_input_and_target(library):
    array = library.array(X)
    negation().run(None, {"x": array}, out={"y": array}, stream=Stream.from_pointer(library.stream))
    assert_same(array.read(), -X)


STRIDED = {
    "transposed": lambda whole: whole.transpose(3, 2, 1, 0),
    "channels last": lambda whole: whole.transpose(0, 3, 1, 2),
    "sliced": lambda whole: whole[:, 1:, ::2, 1:2],
    "reversed": lambda whole: whole[::-1, :, :, ::-1],
    "broadcast": lambda whole: np.broadcast_to(whole[:1, :, :1], whole.shape),
}


@pytest.mark.parametrize("view", STRIDED.values(), ids=STRIDED)
def test_a_strided_array_is_copied_on_the_device(default_library, view):
    whole = random_array((2, 3, 40, 5))
    assert_same(identity(whole).run(None, {"in0": default_library.array(whole, view=view)}), [view(whole)])


@each_protocol
@pytest.mark.parametrize("dtype", [np.bool_, np.float16, ml_dtypes.bfloat16, np.int64])
@pytest.mark.parametrize(
    "view", [np.asarray, np.transpose, lambda whole: whole[:0], lambda whole: whole[1, 1, ...]], ids="xT0s"
)
def test_element_types_and_shapes(default_library, kind, dtype, view):
    whole = (3 * X).astype(np.int8).astype(dtype)
    (result,) = identity(view(whole)).run(None, {"in0": default_library.array(whole, kind, view)})
    assert (result.dtype, result.shape, result.tolist()) == (dtype, view(whole).shape, view(whole).tolist())


@pytest.mark.parametrize("details", [{"read_only": True}, {"device": (dlpack.CUDA_MANAGED, 0)}])
def test_read_only_and_managed_memory_can_be_fed(default_library, details):
    assert_same(negation().run(None, {"x": default_library.array(X, **details)}), [-X])


class HostArray:
    def __init__(self, array, kind):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, lambda: (kind, 0)


class NeedsGradient:
    requires_grad = True

    def detach(self):
        return HostArray(X, dlpack.CPU)


class ArrayLike:
    def __array__(self, dtype=None, copy=None):
        return X


@pytest.mark.parametrize(
    "value", [HostArray(np.asfortranarray(X), dlpack.CPU), HostArray(X, dlpack.CUDA_HOST), NeedsGradient(), ArrayLike()]
)
@pytest.mark.parametrize("provider", [CUDA, CPU])
def test_host_arrays_of_other_libraries_can_be_fed(value, provider):
    assert_same(negation(provider).run(None, {"x": value}), [-X])


class JaxArray(DlpackArray):
    __module__ = "jaxlib._jax"


class Refusing(DlpackArray):
    def __dlpack__(self, **arguments):
        raise BufferError("the producer's own reason")


class Negated(DlpackArray):
    def is_neg(self):
        return True


def elsewhere(library, address):
    return InterfaceArray(library, None, address, X)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda library: library.array(X, device=(dlpack.CUDA, 1)), "'x' is on GPU 1, but the session is on GPU 0"),
        (lambda library: library.array(X, device=(10, 0)), "neither the CPU nor a CUDA GPU"),
        (lambda library: library.array(X.astype(np.float64), view=np.transpose), "has element type float64"),
        (lambda library: library.array(X.ravel()), "has rank 1"),
        (lambda library: library.array(X, Refusing), "'x', a Refusing, .* the producer's own reason"),
        (lambda library: library.array(X, Negated), "resolve_neg"),
        (lambda library: library.array(X.astype(">f4"), InterfaceArray), "'>f4' is not supported"),
        (lambda library: elsewhere(library, X.ctypes.data), "not GPU memory"),
    ],
)
def test_a_wrong_feed_is_refused_before_anything_is_launched(emulator, default_library, make, message):
    session, array, submissions = negation(), make(default_library), emulator.submissions
    with pytest.raises(InvalidArgument, match=message):
        session.run(None, {"x": array})
    assert emulator.submissions == submissions


def test_an_interface_array_is_placed_by_its_address(emulator, default_library):
    emulator.device_count = 2
    memory = Memory(X.nbytes, device_id=1)
    array = elsewhere(default_library, memory.address)
    assert DeviceTensor.from_cuda_array_interface(array).device_id == 1
    with pytest.raises(InvalidArgument, match="'x' is on GPU 1, but the session is on GPU 0"):
        negation().run(None, {"x": array})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda library: library.array(X[:3]), r"has shape \[3, 6\], but the output has shape \[4, 6\]"),
        (lambda library: library.array(X.T, view=np.transpose), r"out\['y'\] is not contiguous"),
        (lambda library: library.array(X, read_only=True), "is read-only"),
        (lambda library: library.array(X, InterfaceArray, read_only=True), "is read-only"),
        (lambda library: library.array(X, JaxArray), "is read-only"),
        (lambda library: library.array(X, device=(dlpack.CUDA, 1)), "is on GPU 1, but the session is on GPU 0"),
        (lambda library: HostArray(X, dlpack.CPU), "not a HostArray on the host"),
    ],
)
def test_a_wrong_target_is_refused_before_anything_is_launched(emulator, default_library, make, message):
    session, target, submissions = negation(), make(default_library), emulator.submissions
    with pytest.raises(InvalidArgument, match=message):
        session.run(None, {"x": X}, out={"y": target})
    assert emulator.submissions == submissions


def test_a_device_tensor_shares_an_array_for_as_long_as_it_lives(library):
    for kind, wrap in (DlpackArray, DeviceTensor.from_dlpack), (InterfaceArray, DeviceTensor.from_cuda_array_interface):
        array = library.array(X, kind)
        tensor, address, memory = wrap(array), array.address, weakref.ref(array.memory)
        del array
        assert tensor.ptr == address
        assert_same(tensor.numpy(), X)
        del tensor
        assert memory() is None
        with pytest.raises(InvalidArgument, match="not contiguous"):
            wrap(library.array(X, kind, np.transpose))
        with pytest.raises(TypeError, match="a list"):
            wrap([1.0])
    with pytest.raises(InvalidArgument, match="on the host"):
        DeviceTensor.from_dlpack(X)


def test_a_consumer_follows_the_run_and_the_host_does_not_wait(library, monkeypatch):
    (y,) = negation().run(None, {"x": X}, device_outputs=True, stream=Stream())
    with monkeypatch.context() as patch:
        forbid_waiting(patch)
        read = library.queue_read_of(y)
    assert_same(read(), -X)


def test_the_array_interface_gives_finished_memory(library):
    (y,) = negation().run(None, {"x": X}, device_outputs=True, stream=Stream())
    found = y.__cuda_array_interface__
    assert (found["data"], found["strides"], found["stream"]) == ((y.ptr, False), None, None)
    assert_same(library.queue_read(y.ptr, found["shape"], found["typestr"])(), -X)
    assert DeviceTensor.empty([1], ml_dtypes.bfloat16).__cuda_array_interface__["typestr"] == "<V2"
    assert not hasattr(DeviceTensor.empty([1], ml_dtypes.float8_e5m2), "__cuda_array_interface__")


def in_use():
    gc.collect()
    get_arena().shrink()
    return get_arena().stats().in_use_bytes


@pytest.mark.parametrize("through", ["dlpack", "interface"])
def test_memory_is_not_reused_under_a_consumer_that_has_let_go(library, through):
    before, tensor = in_use(), DeviceTensor.from_numpy(X)
    if through == "dlpack":
        read = library.queue_read_of(tensor)
    else:
        read = library.queue_read(tensor.__cuda_array_interface__["data"][0], X.shape, X.dtype)
    del tensor
    DeviceTensor.from_numpy(np.zeros_like(X))
    assert in_use() == before
    assert_same(read(), X)


def test_a_consumer_may_destroy_its_stream_before_it_lets_go():
    before, library = in_use(), Library()
    capsule = DeviceTensor.from_numpy(X).__dlpack__(stream=library.stream)
    library.close()
    assert in_use() > before
    del capsule
    assert in_use() == before


def test_memory_lent_for_the_default_stream_returns_without_a_wait(default_library, monkeypatch):
    before = in_use()
    read = default_library.queue_read_of(DeviceTensor.from_numpy(X))
    get_arena().stats()
    driver.wait_for_stream(default_library.stream)
    with monkeypatch.context() as patch:
        forbid_waiting(patch)
        assert get_arena().stats().in_use_bytes == before
    assert_same(read(), X)


@pytest.mark.parametrize(("limit", "value"), [("_MAX_QUARANTINED_BLOCKS", 2), ("_MAX_QUARANTINED_BYTES", 3 << 20)])
def test_memory_lent_for_any_stream_does_not_pile_up(monkeypatch, limit, value):
    monkeypatch.setattr(arena, limit, value)
    in_use()
    reserved = get_arena().stats().reserved_bytes
    for _ in range(20):
        DeviceTensor.empty([2 << 20], np.uint8).__dlpack__(stream=-1)
    assert get_arena().stats().reserved_bytes <= reserved + (4 << 20)


def test_waiting_for_the_device_does_not_spoil_a_capture_in_another_thread():
    stream, waiter = Stream(), threading.Thread(target=get_device().synchronize)

    def start_waiting():
        waiter.start()
        waiter.join(timeout=0.1)
        assert waiter.is_alive()

    driver.destroy_graph(driver.capture_graph(stream.ptr, start_waiting))
    waiter.join()


@pytest.mark.parametrize("dtype", [np.bool_, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.complex128])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
@pytest.mark.parametrize("version", [None, (1, 0)])
def test_a_capsule_describes_its_tensor(dtype, shape, version):
    tensor = DeviceTensor.from_numpy(np.ones(shape, dtype))
    again = DeviceTensor.from_dlpack(tensor.__dlpack__(max_version=version))
    assert (again.shape, again.dtype, again.ptr) == (shape, dtype, tensor.ptr if tensor.nbytes else 0)
    assert again.numpy().tolist() == np.ones(shape, dtype).tolist()


def test_the_requests_of_a_consumer():
    tensor = DeviceTensor.from_numpy(X)
    assert tensor.__dlpack_device__() == (2, 0)
    copy = DeviceTensor.from_dlpack(tensor.__dlpack__(copy=True, dl_device=(2, 0)))
    assert copy.ptr != tensor.ptr
    assert_same(copy.numpy(), X)
    with pytest.raises(BufferError, match="is on GPU 0"):
        tensor.__dlpack__(dl_device=(1, 0))
    with pytest.raises(BufferError, match="int4 cannot be exported"):
        DeviceTensor.empty([2], ml_dtypes.int4).__dlpack__()
    with pytest.raises((BufferError, RuntimeError), match="device"):  # and numpy never reads the address
        np.from_dlpack(tensor)


def test_the_result_of_a_run_that_is_known_to_have_failed_is_not_exported():
    session = open_session(parse_model("g (float[4] x, int64[1] i) => (y) { y = Gather (x, i) }"), CUDA)
    stream, feed = Stream(), {"x": X[:, 0], "i": DeviceTensor.from_numpy(np.array([9]))}
    (y,) = session.run(None, feed, device_outputs=True, stream=stream)
    for read in (lambda: y.__cuda_array_interface__, y.__dlpack__):
        with pytest.raises(InvalidArgument, match="9"):
            read()


def test_real_cupy_arrays_both_ways(gpu):
    if gpu is not None:
        pytest.skip("CuPy's compiled code calls the driver itself")
    import cupy

    session = negation()
    with cupy.cuda.Stream(non_blocking=True):
        x, target = cupy.asarray(X.T.copy()).T, cupy.empty(X.shape, np.float32)
        session.run(None, {"x": x}, out={"y": target})
        (y,) = session.run(None, {"x": target}, device_outputs=True, stream=Stream())
        assert_same([target.get(), cupy.from_dlpack(y).get(), cupy.asarray(y).get()], [-X, X, X])
