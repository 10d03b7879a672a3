"""PyTorch's tensors on a GPU that PyTorch does not hold to be the current one."""

import contextlib
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from onnx_gpu import DeviceTensor
from onnx_gpu.device import driver
from tests.emulator import install
from tests.support import CUDA, assert_same, open_session, parse_model

pytestmark = pytest.mark.cuda

X = np.float32([1, 2, 3])


class TorchDevices:
    """How `torch.cuda` chooses a GPU, by `c10/cuda/CUDAFunctions.cpp`. It goes back to one that has no context by
    remembering its number, and answers with that until it next selects one."""

    def __init__(self, without_context):
        self._without_context, self._remembered = without_context, None

    def current_device(self):
        return driver._runtime().getDevice() if self._remembered is None else self._remembered

    @contextlib.contextmanager
    def device(self, index):
        previous, self._remembered = self.current_device(), None
        driver._runtime().setDevice(index)
        try:
            yield
        finally:
            if previous in self._without_context:
                self._remembered = previous
            else:
                driver._runtime().setDevice(previous)


class Tensor:
    def __init__(self, cuda, values, gpu):
        with cuda.device(gpu):
            self._cuda, self.memory = cuda, DeviceTensor.from_numpy(values, gpu)

    def __dlpack_device__(self):
        return self.memory.__dlpack_device__()

    def __dlpack__(self, **options):
        if self._cuda.current_device() != self.memory.device_id:
            raise BufferError("the tensor is not on the current device")
        return self.memory.__dlpack__(**options)


def negation(device_id):
    return open_session(parse_model("g (float[3] x) => (y) { y = Neg (x) }"), CUDA, device_id=device_id)


@pytest.mark.parametrize("without_context", [{0}, set()], ids=["GPU 0 unused", "GPU 0 used"])
def test_a_tensor_on_the_second_gpu_is_taken_and_torch_stays_on_the_first(emulator, monkeypatch, without_context):
    install(device_count=2)
    cuda = TorchDevices(without_context)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(Tensor=Tensor, cuda=cuda))
    try:
        x, y = Tensor(cuda, X, 1), Tensor(cuda, 0 * X, 1)
        negation(1).run(None, {"x": x}, out={"y": y})
        assert_same([y.memory.numpy(), DeviceTensor.from_dlpack(x).numpy()], [-X, X])
        assert cuda.current_device() == 0
    finally:
        driver._runtime().setDevice(0)


def test_so_is_the_real_pytorchs(gpu):
    if gpu or driver.count_devices() < 2:
        pytest.skip("needs two real GPUs")
    torch = pytest.importorskip("torch")
    before = torch.cuda.current_device()
    assert_same(negation(1).run(None, {"x": torch.from_numpy(X).to("cuda:1")}), [-X])
    assert torch.cuda.current_device() == before
