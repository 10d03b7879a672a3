"""`devices()`."""

import sys

import pytest

from onnx_gpu.device import driver
from onnx_gpu.device.inventory import devices
from tests.device.other_library import Memory

pytestmark = pytest.mark.cuda


def test_the_first_gpu_is_described():
    first = devices()[0]
    assert (first.device_id, first.name) == (0, driver.read_properties(0)["name"].decode())
    assert 0 <= first.free_memory_bytes <= first.total_memory_bytes
    assert 0 <= first.load_percent <= 100


def test_each_gpu_has_its_own_memory_and_load(emulator, monkeypatch):
    import pynvml

    emulator.device_count = 2
    monkeypatch.setattr(emulator, "load_percent", {0: 10, 1: 90})
    before, _held, after = devices(), Memory(1 << 20, device_id=1), devices()
    assert [(each.device_id, each.load_percent) for each in after] == [(0, 10), (1, 90)]
    assert [a.free_memory_bytes - b.free_memory_bytes for a, b in zip(before, after, strict=True)] == [0, 1 << 20]
    assert pynvml.nvmlLib.initialisations == 0


@pytest.mark.parametrize(
    ("refused", "known"),
    [
        (None, (False, False)),
        ("nvmlInit", (False, False)),
        ("nvmlDeviceGetHandleByPciBusId", (False, False)),
        ("nvmlDeviceGetMemoryInfo", (False, True)),
        ("nvmlDeviceGetUtilizationRates", (True, False)),
    ],
)
def test_what_nvml_cannot_tell_is_none(monkeypatch, refused, known):
    import pynvml

    def refuse(*arguments):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    if refused:
        monkeypatch.setattr(pynvml, refused, refuse)
    else:
        monkeypatch.setitem(sys.modules, "pynvml", None)
    first = devices()[0]
    assert first.total_memory_bytes > 0
    assert (first.free_memory_bytes is not None, first.load_percent is not None) == known


def test_no_gpu_is_an_empty_list(emulator):
    emulator.device_count = 0
    assert devices() == []
