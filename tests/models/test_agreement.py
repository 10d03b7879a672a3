import onnx
import pytest

from tests.models.catalog import MODELS, Aligned, Close, model_path, read_feeds
from tests.models.marks import for_models
from tests.support import CPU, assert_same, on_both_providers, open_session, run_onnxruntime

pytestmark = pytest.mark.full


def assert_aligned(got, want, min_cosine):
    assert (got.dtype, got.shape) == (want.dtype, want.shape) and Aligned(min_cosine).admits(got, want)


@on_both_providers
@for_models(MODELS)
def test_a_model_agrees_with_onnxruntime(name, provider):
    oracle = pytest.importorskip("onnxruntime").InferenceSession(model_path(name), providers=[CPU])
    session, limit = open_session(model_path(name), provider), MODELS[name]
    for feed in read_feeds(name):
        for got, want in zip(session.run(None, feed), oracle.run(None, feed), strict=True):
            if isinstance(limit, Close):
                assert_same(got, want, rtol=limit.tolerance, atol=limit.tolerance)
            else:
                assert_aligned(got, want, limit.min_cosine)


@on_both_providers
def test_an_int4_decoder_agrees_closely_once_onnxruntime_computes_in_float32(provider):
    exact = onnx.load(model_path("smollm2_int4"))
    for attribute in (each for node in exact.graph.node for each in node.attribute if each.name == "accuracy_level"):
        attribute.i = 1
    session = open_session(model_path("smollm2_int4"), provider)
    for feed in read_feeds("smollm2_int4"):
        assert_same(session.run(None, feed), run_onnxruntime(exact, feed), rtol=1e-3, atol=1e-3)
