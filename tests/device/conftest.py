import contextlib

import pytest

from onnx_gpu.device.device import get_device
from tests.device.other_library import Library
from tests.emulator import EmulatorFault


@pytest.fixture
def idle_device(gpu):
    """For a test that may wait for the whole device, which would run the work that other tests left queued."""
    for queue in gpu.queues_of(0) if gpu else ():
        with gpu.lock, contextlib.suppress(EmulatorFault):
            queue.end().reach()
    yield
    get_device().arena.shrink()  # so that no later test has to wait for the memory that this one lent


@pytest.fixture(params=["default stream", "own stream"])
def library(request, idle_device):
    library = Library(on_default_stream=request.param == "default stream")
    yield library
    library.close()


@pytest.fixture
def default_library(idle_device):
    library = Library(on_default_stream=True)
    yield library
    library.close()
