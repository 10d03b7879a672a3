"""Opening a device, and each reason why CUDA cannot be used."""

import sys

import pytest

from onnx_gpu.device import device, driver, libraries
from onnx_gpu.device.device import get_arena, get_device, why_cuda_is_unusable
from onnx_gpu.errors import EPFail, InvalidArgument
from tests.emulator import install

pytestmark = pytest.mark.cuda


@pytest.fixture
def cuda(monkeypatch):
    """CuPy's runtime, in a process that has opened no device yet."""
    monkeypatch.setattr(device, "_devices", {})
    return driver._runtime()


def assert_unusable(cause: str) -> None:
    assert cause in why_cuda_is_unusable()
    with pytest.raises(EPFail) as raised:
        get_device()
    assert cause in raised.value.reason


def test_a_usable_device():
    assert why_cuda_is_unusable() is None
    assert get_device() is get_device(0)
    assert get_arena() is get_device().arena
    assert get_device().properties.architecture >= 75


@pytest.mark.parametrize("device_id", [-1, 99, "0"])
def test_a_device_that_is_not_there(device_id):
    with pytest.raises(InvalidArgument, match=f"there is no GPU {device_id!r}"):
        get_device(device_id)


def test_no_cupy(cuda, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(driver, "import_cupy", driver.import_cupy.__wrapped__)
    monkeypatch.setattr(driver, "_runtime", driver._runtime.__wrapped__)
    assert_unusable("CuPy is not installed; install onnx-gpu with its cuda12 or cuda13 extra")


def test_a_broken_cupy(cuda, monkeypatch):
    def fail() -> None:
        raise ImportError("libstdc++ is too old")

    monkeypatch.setattr(driver, "_runtime", fail)
    assert_unusable("CuPy could not be imported (libstdc++ is too old)")


@pytest.mark.parametrize(
    ("version", "cause"), [(0, "no NVIDIA driver was found"), (11080, "driver is too old: it supports CUDA 11.8")]
)
def test_no_driver_or_an_old_one(cuda, monkeypatch, version, cause):
    monkeypatch.setattr(cuda, "driverGetVersion", lambda: version)
    assert_unusable(cause)


def test_a_driver_that_counts_no_gpu(cuda, monkeypatch):
    monkeypatch.setattr(cuda, "getDeviceCount", lambda: 0)
    assert_unusable("reports no GPU")


def test_every_gpu_is_hidden(emulator, cuda):
    install(device_count=0)
    assert_unusable("no CUDA-capable device")


def test_a_missing_library(cuda, monkeypatch):
    from cuda import pathfinder

    def fail(name: str) -> None:
        raise pathfinder.DynamicLibNotFoundError(f"no lib{name}.so\nand a long list of places")

    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", fail)
    monkeypatch.setattr(device, "load_library", libraries.load_library.__wrapped__)
    assert_unusable("the library libnvrtc is missing (no libnvrtc.so); install onnx-gpu with its cuda")


def test_an_old_card_matters_only_if_there_is_no_other(cuda, monkeypatch):
    usable = cuda.getDeviceProperties(0)
    cards = [usable | {"name": b"Tesla V100", "major": 7, "minor": 0}]
    monkeypatch.setattr(cuda, "getDeviceProperties", cards.__getitem__)
    monkeypatch.setattr(cuda, "getDeviceCount", cards.__len__)
    assert_unusable("Tesla V100 has compute capability 7.0, and 7.5 is the oldest supported")
    cards.append(usable)
    assert why_cuda_is_unusable() is None
