"""Random graphs give the same results however they are run."""

import numpy as np
import pytest
from hypothesis import given

from onnx_gpu import OnnxGpuError
from tests.properties.graphs import graphs
from tests.properties.long_graphs import WITNESS, long_graph
from tests.properties.settings import examples, seeds
from tests.support import CPU, CUDA, assert_same, on_both_providers, open_session, run_onnxruntime


def assert_close(got, want):
    for one, other in zip(got, want, strict=True):
        scale = np.abs(other[np.isfinite(other)]).max(initial=1)
        assert_same(one, other, rtol=1e-4, atol=1e-4 * scale)


def check_against_plain_cpu(drawn, session):
    """One session takes all the feeds, so that a plan which outlives its guards shows."""
    oracle = open_session(drawn.model, CPU, optimize=False)
    for feed in [*drawn.feeds, drawn.feeds[0]]:
        try:
            want = oracle.run(None, feed)
        except OnnxGpuError as error:
            if "out of range" not in str(error):  # an index that no output depends on may go unchecked
                with pytest.raises(OnnxGpuError):
                    session.run(None, feed)
        else:
            assert_close(session.run(None, feed), want)


@pytest.mark.cuda
@pytest.mark.slow
@examples(150)
@given(graphs())
def test_cuda_agrees_with_the_cpu(drawn):
    check_against_plain_cpu(drawn, open_session(drawn.model, CUDA))


@pytest.mark.slow
@on_both_providers
@pytest.mark.parametrize("seed", seeds(12))
def test_long_graphs_with_control_flow_over_a_sequence_of_shapes(provider, seed):
    drawn = long_graph(seed)
    session, oracle = open_session(drawn.model, provider), open_session(drawn.model, CPU, optimize=False)
    for feed in drawn.feeds:
        got = session.run(None, feed)
        for output, array in zip(session.get_outputs(), got, strict=True):
            assert np.isfinite(array).all() and not (output.name.startswith(WITNESS) and array.any()), output.name
        assert_close(got, oracle.run(None, feed))


@examples(60)
@given(graphs())
def test_the_passes_change_no_result(drawn):
    check_against_plain_cpu(drawn, open_session(drawn.model, CPU))


@examples(60)
@given(graphs())
def test_the_cpu_agrees_with_onnxruntime(drawn):
    feed = drawn.feeds[0]
    assert_close(open_session(drawn.model, CPU).run(None, feed), run_onnxruntime(drawn.model, feed))
