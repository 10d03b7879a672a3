"""`pinned_empty`, and the copies that go straight to and from its arrays."""

import gc

import ml_dtypes
import numpy as np
import pytest

from onnx_gpu import DeviceTensor, InvalidArgument, Stream
from onnx_gpu.device import driver, pinned
from onnx_gpu.device.pinned import pinned_empty
from tests.support import CUDA, assert_same, open_session, parse_model, random_array

pytestmark = pytest.mark.cuda


@pytest.fixture
def host_addresses(monkeypatch):
    """The host's side of each copy."""
    seen, to_device, to_host = [], driver.copy_to_device, driver.copy_to_host
    monkeypatch.setattr(driver, "copy_to_device", lambda *copy: (seen.append(copy[1]), to_device(*copy)))
    monkeypatch.setattr(driver, "copy_to_host", lambda *copy: (seen.append(copy[0]), to_host(*copy)))
    return seen


@pytest.mark.parametrize("shape", [(), 3, (0, 2), [2, 3]])
def test_it_is_an_ordinary_array(shape):
    array = pinned_empty(shape, ml_dtypes.bfloat16)
    array[...] = 2
    assert type(array) is np.ndarray
    assert_same(DeviceTensor.from_numpy(array).numpy(), np.full(shape, 2, ml_dtypes.bfloat16))


def test_a_view_keeps_the_memory():
    view = pinned_empty(8, np.int32)[2:]
    view[:] = 7
    gc.collect()
    pinned_empty(8, np.int32)[:] = 0
    assert view.tolist() == [7] * 6


def test_copies_use_the_array_itself(host_addresses):
    source, target = pinned_empty((3, 5), np.float32), pinned_empty((2, 5), np.float32)
    source[:] = random_array((3, 5))
    assert DeviceTensor.from_numpy(source[1:]).numpy(out=target) is target
    assert host_addresses == [source[1:].ctypes.data, target.ctypes.data]
    assert_same([target, DeviceTensor.from_numpy(source.T).numpy()], [source[1:], source.T])


@pytest.mark.parametrize("queued", [False, True])
def test_an_array_may_change_as_soon_as_a_call_returns(host_addresses, queued):
    session = open_session(parse_model("g (float[N] x) => (y) { y = Neg (x) }"), CUDA)
    x, stream = pinned_empty(pinned.MIN_DIRECT_FEED_BYTES // 4, np.float32), Stream() if queued else None
    x[:] = 1
    (y,) = session.run(None, {"x": x}, device_outputs=queued, stream=stream)
    assert (x.ctypes.data in host_addresses) is not queued
    copy = DeviceTensor.from_numpy(x, stream=stream)
    x[:] = 2
    assert_same([y.numpy() if queued else y, copy.numpy()], [-np.ones_like(x), np.ones_like(x)])
    identity = id(pinned.pinned_block(x))
    assert identity in pinned.large_arrays
    del x
    assert identity not in pinned.large_arrays


def test_wrong_arguments():
    with pytest.raises(InvalidArgument, match="negative"):
        pinned_empty([-1], np.float32)
    with pytest.raises(InvalidArgument, match="not object"):
        pinned_empty([1], object)
    for out in (np.empty(3, np.float32), np.empty(4, np.int32), np.empty(8, np.float32)[::2], [0] * 4):
        with pytest.raises(InvalidArgument, match=r"float32 array of shape \[4\]"):
            DeviceTensor.empty([4], np.float32).numpy(out=out)
