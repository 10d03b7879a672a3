import pickle
import weakref

import ml_dtypes
import numpy as np
import pytest

from onnx_gpu.device import transfer
from onnx_gpu.device.device import get_device
from onnx_gpu.device.stream import Stream
from onnx_gpu.device.tensor import DeviceTensor
from onnx_gpu.errors import InvalidArgument
from tests.device.lifetimes import failing_work

pytestmark = pytest.mark.cuda

GRID = np.arange(24).reshape(4, 6)
ARRAYS = {
    "float32": GRID.astype(np.float32),
    "bfloat16": GRID.astype(ml_dtypes.bfloat16),
    "bool": GRID % 3 == 0,
    "scalar": np.array(2.5),
    "empty": np.zeros((3, 0), np.int8),
    "transposed": GRID.T,
    "strided": GRID[::-1, ::2],
    "broadcast": np.broadcast_to(np.int16(7), (2, 3)),
    "big-endian": GRID.astype(">i4"),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_round_trip(name):
    array = ARRAYS[name]
    tensor = DeviceTensor.from_numpy(array)
    assert (tensor.shape, tensor.ndim, tensor.nbytes, tensor.device_id) == (array.shape, array.ndim, array.nbytes, 0)
    for result in (tensor.numpy(), tensor.copy().numpy()):
        assert (result.dtype, result.shape, result.tolist()) == (tensor.dtype, array.shape, array.tolist())


def test_an_array_may_change_as_soon_as_its_upload_is_queued():
    array = np.arange(10)
    tensor = DeviceTensor.from_numpy(array, stream=Stream())
    array[:] = 0
    np.testing.assert_array_equal(tensor.numpy(), np.arange(10))


def test_a_large_array_goes_in_pieces_through_little_pinned_memory(monkeypatch):
    monkeypatch.setattr(transfer, "_PIECE_BYTES", 1024)
    pinned_arena = get_device().pinned_arena
    pinned_arena.shrink()
    before = pinned_arena.stats().in_use_bytes
    array = np.arange(25_001, dtype=np.int32)
    tensor = DeviceTensor.from_numpy(array, stream=Stream())
    assert pinned_arena.stats().in_use_bytes - before <= 1024 * transfer._PIECES_IN_FLIGHT
    np.testing.assert_array_equal(tensor.numpy(), array)


def test_a_copy_is_ordered_after_an_upload_on_another_stream_and_keeps_its_source():
    copy = DeviceTensor.from_numpy(GRID, stream=Stream()).copy(stream=Stream())
    DeviceTensor.from_numpy(-GRID)  # would take the source's memory, were it free
    np.testing.assert_array_equal(copy.numpy(), GRID)


def test_a_view_shares_memory_and_keeps_it_alive():
    tensor = DeviceTensor.from_numpy(np.arange(8, dtype=np.int32), stream=Stream())
    view = tensor.view([2, 2], np.uint32, byte_offset=8).view([3], byte_offset=4)
    assert (view.ptr, view.dtype) == (tensor.ptr + 12, np.uint32)
    del tensor
    DeviceTensor.from_numpy(np.zeros(8, np.int32))
    assert view.numpy().tolist() == [3, 4, 5]


@pytest.mark.parametrize(
    ("shape", "offset", "message"),
    [([5], 0, "does not fit"), ([1], -4, "does not fit"), ([1], 2, "not a multiple of 4")],
)
def test_a_bad_view(shape, offset, message):
    with pytest.raises(InvalidArgument, match=message):
        DeviceTensor.empty([4], np.float32).view(shape, byte_offset=offset)


def test_from_pointer_keeps_the_owner_alive():
    owner = DeviceTensor.from_numpy(GRID)
    tensor, watcher = DeviceTensor.from_pointer(owner.ptr, [3], GRID.dtype, owner=owner), weakref.ref(owner)
    del owner
    assert watcher() is not None
    assert tensor.numpy().tolist() == [0, 1, 2]
    del tensor
    assert watcher() is None


def test_every_read_raises_the_fault_of_the_work_that_wrote_the_tensor():
    tensor = DeviceTensor.empty([1], np.float32)
    tensor._block.mark_written(failing_work(Stream(), lambda: InvalidArgument("index 9 is out of range")))
    for read in (tensor.numpy, tensor.numpy, tensor.copy):
        with pytest.raises(InvalidArgument, match="index 9"):
            read()


def test_bad_arguments():
    with pytest.raises(InvalidArgument, match="negative sizes"):
        DeviceTensor.empty([-1], np.float32)
    with pytest.raises(InvalidArgument, match="numbers or booleans"):
        DeviceTensor.from_numpy(np.array(["text"]))
    with pytest.raises(InvalidArgument, match="the stream is on GPU 0, but GPU 1"):
        DeviceTensor.from_numpy(GRID, 1, stream=Stream())
    with pytest.raises(InvalidArgument, match="not a multiple of 8"):
        DeviceTensor.from_pointer(4, [1], np.int64)
    with pytest.raises(TypeError, match="from_numpy"):
        DeviceTensor(GRID)


@pytest.mark.parametrize("convert", [np.asarray, pickle.dumps])
def test_nothing_reaches_the_host_implicitly(convert):
    with pytest.raises(TypeError, match=r"numpy\(\)"):
        convert(DeviceTensor.from_numpy(GRID))


def test_a_list_of_large_integers_keeps_every_bit():
    assert DeviceTensor.from_numpy([2**63 + 1, 1]).numpy().tolist() == [2**63 + 1, 1]
