"""`explain` says what caused each lowering, with the model's own names for its sizes."""

import numpy as np
import pytest

from onnx_gpu.providers.cuda.planning.misses import FIRST_RUN
from tests.cuda.small_models import cuda_part
from tests.support import CUDA, open_session, parse_model, random_array

pytestmark = pytest.mark.cuda


def later_causes(text, feeds, **constants):
    session = open_session(parse_model(text, **constants), CUDA)
    for feed in feeds:
        session.run(None, feed)
    part = cuda_part(session)
    first, *later = part["lowering_causes"]
    assert first == FIRST_RUN and 1 + len(later) == part["lowerings"]
    return later


def shaped(*shapes):
    return [{"x": random_array(shape)} for shape in shapes]


def test_a_choice_of_kernel_names_the_node_and_the_nearest_plan():
    text = "g (float[batch, length, 256] x) => (y) { [head] y = MatMul (x, w) }"
    causes = later_causes(text, shaped((2, 9, 256), (3, 7, 256), (1, 1, 256), (0, 1, 256)), w=random_array((256, 256)))
    assert causes == [
        "The nearest plan needs batch * length >= 5, to choose a kernel for node 'head' (MatMul). "
        "This run has batch = 1 and length = 1.",
        "The nearest plan needs batch >= 1, since only positive sizes share a plan. This run has batch = 0.",
    ]


def test_an_axis_without_a_name_and_a_division():
    text = "g (float[?] x) => (y) { n = Shape (x) r = Mod (n, four) [cut] y = Slice (x, zero, r) }"
    (cause,) = later_causes(text, shaped((5,), (6,), (8,)), four=[4], zero=[0])
    assert cause == "The nearest plan needs (x.shape[0] % 4) >= 1, for node 'cut' (Slice). This run has x.shape[0] = 8."


def test_a_fed_size_that_changes_for_the_first_time():
    text = "g (float[9] x, int64[1] k) => (y, at) { y, at = TopK (x, k) }"
    (cause,) = later_causes(text, [{"x": random_array((9,)), "k": np.int64([k])} for k in (3, 4, 5)])
    assert cause == "The nearest plan needs k[0] == 3, since that size had never changed. This run has k[0] = 4."


def test_sizes_of_one_name_that_come_to_differ():
    text = "g (float[n] a, float[n] b) => (y) { y = Concat <axis = 0> (a, b) }"
    (cause,) = later_causes(text, [{"a": random_array((3,)), "b": random_array((n,))} for n in (3, 4)])
    assert cause.startswith("The nearest plan needs a.shape[0] == b.shape[0], since those sizes were equal")


def test_another_rank():
    (cause,) = later_causes("g (float[] x) => (y) { y = Neg (x) }", shaped((3,), (3, 2)))
    assert cause == "The latest plan needs 'x' to have rank 1. This run has rank 2."


def test_a_fed_float_is_shown_as_a_float():
    text = "g (float end) => (y) { [count] y = Range (one, end, one) }"
    causes = later_causes(text, [{"end": np.float32(end)} for end in (3.5, 4.5, 5.5, 0.5)], one=np.float32(1))
    assert causes == [
        "The nearest plan needs another value of end, since that size had never changed. This run has end = 4.5.",
        "The nearest plan needs another result of what is computed from end, for node 'count' (Range). "
        "This run has end = 0.5.",
    ]


def test_a_negative_value_is_named_with_its_sign():
    text = "g (float[9] x, int64[1] start) => (y) { y = Slice (x, start, end) }"
    feeds = [{"x": random_array((9,)), "start": np.int64([start])} for start in (-3, -4, -5, 2)]
    assert later_causes(text, feeds, end=[9]) == [
        "The nearest plan needs -start[0] == 3, since that size had never changed. This run has -start[0] = 4.",
        "The latest plan needs 'start' to have another shape, or other signs.",
    ]
