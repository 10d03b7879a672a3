"""Uploads of arrays in any layout, and of several that are joined on the way."""

import numpy as np
import pytest

from onnx_gpu import DeviceTensor, Stream
from onnx_gpu.device import transfer
from tests.support import random_array

pytestmark = pytest.mark.cuda

MATRIX = random_array((300, 70))
CASES = {
    "contiguous": [MATRIX],
    "transposed": [MATRIX.T],
    "reversed": [MATRIX.T[::-1, ::-2]],
    "broadcast": [np.broadcast_to(MATRIX[0], (40, 70))],
    "three axes": [MATRIX.reshape(10, 30, 70).transpose(2, 0, 1)],
    "side by side": [MATRIX[:70], MATRIX.T, MATRIX[:70, :0], MATRIX[:70, :1]],
    "three axes, joined": [MATRIX.reshape(10, 30, 70), MATRIX[:20].reshape(10, 2, 70)],
}


@pytest.mark.parametrize("piece_bytes", [1001, 60_000, 1 << 20], ids=["under a row", "some rows", "all"])
@pytest.mark.parametrize("arrays", CASES.values(), ids=CASES)
def test_the_device_gets_the_elements_in_row_major_order(monkeypatch, arrays, piece_bytes):
    monkeypatch.setattr(transfer, "_PIECE_BYTES", piece_bytes)
    expected = np.concatenate(arrays, axis=1)
    tensor = DeviceTensor.from_numpy(np.zeros(expected.shape, expected.dtype))
    transfer.upload_all([(tensor.ptr, arrays)], Stream()).wait()
    np.testing.assert_array_equal(tensor.numpy(), expected)
