"""A specialized kernel is reused only where it holds."""

import gc
import weakref

import numpy as np
import pytest

from onnx_gpu.errors import Fail
from onnx_gpu.providers.cpu.specialization import MAX_KERNELS, with_kept_kernels
from tests.operators.node_cases import floats, ints
from tests.support import CPU, assert_same, node_model, open_session, run_node
from tests.support import random_array as rand

X, OTHER = rand((2, 1, 4, 1)), rand((2, 1, 4, 1), seed=1)
IMAGE = rand((1, 2, 5, 5))

# Inputs of the same shapes twice, whose values differ.
SAME_SHAPES = [
    ("Reshape", [X, ints(2, 4)], [OTHER, ints(4, 2)], {}),
    ("Squeeze", [X, ints(1)], [OTHER, ints(3)], {}),
    ("Unsqueeze", [X, ints(0)], [OTHER, ints(4)], {}),
    ("Expand", [X, ints(1, 1)], [OTHER, ints(4, 3)], {}),
    ("Split", [X, ints(1, 3)], [OTHER, ints(2, 2)], {"axis": 2, "outputs": 2}),
    ("Slice", [X, ints(0), ints(2), ints(2), ints(1)], [X, ints(1), ints(2), ints(2), ints(1)], {}),
    ("Slice", [X, ints(0), ints(2), ints(2), ints(1)], [X, ints(0), ints(3), ints(2), ints(1)], {}),
    ("Slice", [X, ints(0), ints(2), ints(2), ints(1)], [X, ints(0), ints(2), ints(0), ints(1)], {}),
    ("Slice", [X, ints(0), ints(2), ints(2), ints(1)], [X, ints(0), ints(2), ints(2), ints(2)], {}),
    ("Pad", [X, ints(1, 0), floats(1), ints(2)], [X, ints(1, 0), floats(2), ints(2)], {}),
    ("Pad", [X, ints(1, 0), floats(1), ints(2)], [X, ints(1, 0), floats(1), ints(0)], {}),
    ("Pad", [X, ints(1, 0), None, ints(2)], [OTHER, ints(-1, 2), None, ints(2)], {"mode": "reflect"}),
    ("ReduceSum", [X, ints(0)], [OTHER, ints(2)], {}),
    ("Conv", [IMAGE, rand((3, 2, 2, 2)), rand((3,))], [-IMAGE, rand((3, 2, 2, 2), seed=1), floats(1, 2, 3)], {}),
    ("MatMul", [rand((40, 300)), rand((300, 96))], [rand((300, 40)).T, rand((96, 300)).T], {}),
]


@pytest.mark.parametrize(("op_type", "first", "second", "details"), SAME_SHAPES, ids=[case[0] for case in SAME_SHAPES])
def test_a_run_does_not_depend_on_the_one_before(op_type, first, second, details):
    model, _ = node_model(op_type, first, **details)
    session = open_session(model, CPU)
    for inputs in first, second, second, first:
        feed = node_model(op_type, inputs, **details)[1]
        assert_same(session.run(None, feed), run_node(CPU, op_type, inputs, **details), rtol=0, atol=0)


def test_shapes_that_do_not_fit_fail_every_time():
    session = open_session(node_model("Reshape", [X, ints(8)], dynamic=True)[0], CPU)
    for _ in range(2):
        assert_same(session.run(None, {"in0": X, "in1": ints(8)}), [X.ravel()])
        with pytest.raises(Fail, match="cannot reshape"):
            session.run(None, {"in0": X, "in1": ints(7)})


@pytest.mark.parametrize(("op_type", "first", "second", "details"), SAME_SHAPES, ids=[case[0] for case in SAME_SHAPES])
def test_a_kernel_keeps_no_feed_alive(op_type, first, second, details):
    model, feed = node_model(op_type, second, **details)
    session, feed = open_session(model, CPU), {name: array.copy() for name, array in feed.items()}
    session.run(None, feed)
    references = [weakref.ref(array) for array in feed.values()]
    del feed
    gc.collect()
    assert all(reference() is None for reference in references)


def test_a_shape_is_specialized_once_and_only_so_many_are_kept():
    specialized = []
    operator = with_kept_kernels(lambda x: specialized.append(len(x)) or len, varying=[0], host=[])
    sizes = [1, 2, 1, 2, *range(3, MAX_KERNELS + 2), 1]
    assert [operator(np.zeros(size)) for size in sizes] == sizes
    assert specialized == [*range(1, MAX_KERNELS + 2), 1]
