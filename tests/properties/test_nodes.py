"""Random nodes of each family: CUDA against the CPU provider, and that against onnxruntime."""

import ml_dtypes
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from onnxruntime.capi import onnxruntime_pybind11_state as onnxruntime_errors

from tests.properties.nodes import FAMILIES, FLOATS, OPSET, nodes
from tests.properties.settings import examples
from tests.support import CPU, CUDA, assert_same, node_model, open_session, run_onnxruntime

for_each_family = pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)


def model_of(node, dynamic=False):
    return node_model(node.op_type, node.inputs, opset=OPSET, outputs=node.outputs, dynamic=dynamic, **node.attributes)


def assert_close(got, want):
    for one, other in zip(got, want, strict=True):
        # A 16-bit result may fall on either side of a tie.
        is_half = other.dtype in FLOATS and other.itemsize == 2
        assert_same(one, other, rtol=float(ml_dtypes.finfo(other.dtype).eps) if is_half else 1e-4, atol=1e-5)


@pytest.mark.cuda
@pytest.mark.slow
@for_each_family
@examples(30)
@given(data=st.data(), dynamic=st.booleans())
def test_cuda_agrees_with_the_cpu(family, data, dynamic):
    model, feed = model_of(data.draw(nodes(family)), dynamic)
    assert_close(open_session(model, CUDA).run(None, feed), open_session(model, CPU).run(None, feed))


@for_each_family
@examples(30)
@given(data=st.data())
def test_the_cpu_agrees_with_onnxruntime(family, data):
    node = data.draw(nodes(family))
    # onnxruntime rounds 16-bit floats at other points, and numpy cannot hand it bfloat16.
    assume(not any(each is not None and each.dtype in FLOATS and each.itemsize == 2 for each in node.inputs))
    assume(node.attributes.get("to") != 16)
    model, feed = model_of(node)
    try:
        want = run_onnxruntime(model, feed)
    except onnxruntime_errors.NotImplemented:
        assume(False)
    assert_close(open_session(model, CPU).run(None, feed), want)
