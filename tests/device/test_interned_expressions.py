"""The process's table of expressions keeps nothing of a session that has ended."""

import gc
import weakref

import pytest

from onnx_gpu.providers.cuda.sizes.interning import interned
from tests.cuda.small_models import encoder, encoder_feed
from tests.support import CUDA, open_session


@pytest.mark.cuda
def test_a_closed_sessions_graph_is_freed():
    session = open_session(encoder(), CUDA)
    session.run(None, encoder_feed(2, 5))
    graph = weakref.ref(next(iter(session._executor.placements)).graph)
    session.close()
    gc.collect()
    assert graph() is None


def test_keys_with_one_hash_stay_apart():
    class Node:
        def __init__(self, value):
            self.value = value

    assert hash(-1) == hash(-2)
    first, second, again = (interned(Node, value) for value in (-1, -2, -2))
    assert (first.value, second.value, again is second) == (-1, -2, True)
