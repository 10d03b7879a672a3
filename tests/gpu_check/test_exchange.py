"""The probes of exchange, against a stand-in library that keeps to the protocols or breaks them on purpose."""

import contextlib

import numpy as np
import pytest

from onnx_gpu.device import dlpack
from tests.device import other_library
from tests.gpu_check.exchange_probes import Library, check_exchange

pytestmark = pytest.mark.cuda


@pytest.fixture
def stand_in(emulator):
    library = other_library.Library()
    yield library
    library.close()


def described(library, consumer_stream):
    def from_dlpack(tensor):
        capsule = tensor.__dlpack__(stream=consumer_stream, max_version=(1, 0))
        found = dlpack.read_capsule(capsule)
        return other_library.DlpackArray(library, capsule, found.address, np.empty(found.shape, found.dtype))

    def from_interface(tensor):
        address, _ = tensor.__cuda_array_interface__["data"]
        return other_library.DlpackArray(library, tensor, address, np.empty(tensor.shape, tensor.dtype))

    def increment(array):
        library.queue_write(array.address, array.read() + 1)
        return array

    return Library(
        library.array,
        lambda array: array.read(),
        from_dlpack,
        lambda array: array.address,
        from_interface=from_interface,
        own_stream=lambda: contextlib.nullcontext(library.stream),
        transpose=lambda array: library.array(array.read(), view=np.transpose),
        increment=increment,
    )


def test_a_library_that_keeps_to_the_protocols_passes(stand_in):
    assert check_exchange(described(stand_in, stand_in.stream)) == "33 of 33 cases are right"


def test_a_feed_that_is_read_too_early_is_noticed(stand_in):
    stand_in.hand_over = lambda stream: None
    with pytest.raises(AssertionError, match="unfinished feed: AssertionError: read too early"):
        check_exchange(described(stand_in, stand_in.stream))


def test_a_result_that_is_read_too_early_is_noticed(stand_in):
    with pytest.raises(AssertionError, match="unfinished result: AssertionError: read too early"):
        check_exchange(described(stand_in, consumer_stream=-1))
