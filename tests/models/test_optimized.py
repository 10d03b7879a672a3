"""What onnxruntime's optimisers make of a model gives the original's results, in no more launches."""

import functools

import numpy as np
import onnx
import pytest

from tests.models.optimized.catalog import FORMS, model_path, read_feeds
from tests.support import CUDA, assert_same, on_both_providers, open_session, run_onnxruntime

pytestmark = pytest.mark.full

for_forms = pytest.mark.parametrize(("name", "title"), [(name, title) for name in FORMS for title in FORMS[name]])


def as_declared(feed, session):
    """An optimiser may drop an input, or turn ids into int32."""
    narrowed = {each.name: each.type == "tensor(int32)" for each in session.get_inputs()}
    return {name: feed[name].astype(np.int32) if is_narrowed else feed[name] for name, is_narrowed in narrowed.items()}


@functools.cache
def original_results(name):
    return [run_onnxruntime(str(model_path(name)), feed) for feed in read_feeds(name)]


@functools.cache
def launch_counts(name, title):
    session = open_session(model_path(name, title), CUDA)
    parts = (session.explain(as_declared(feed, session))["parts"] for feed in read_feeds(name))
    return np.array([len(part["launches"]) for (part,) in parts])


@for_forms
def test_the_optimiser_wrote_the_operators_that_the_form_is_for(name, title):
    written = {node.op_type for node in onnx.load(model_path(name, title)).graph.node}
    assert written.issuperset(FORMS[name][title].operators.split())


@on_both_providers
@for_forms
def test_a_form_agrees_with_its_original(name, title, provider):
    form, session = FORMS[name][title], open_session(model_path(name, title), provider)
    tolerance = 2e-2 if form.is_float16 else 1e-4
    for feed, want in zip(read_feeds(name), original_results(name), strict=True):
        if form.is_packed:  # the padding is restored as zeros
            want = [want[0] * feed["attention_mask"][..., None].astype(np.float32), *want[1:]]
        assert_same(session.run(None, as_declared(feed, session)), want, rtol=tolerance, atol=tolerance)


@pytest.mark.cuda
@for_forms
def test_a_form_takes_no_more_launches_than_its_original(name, title):
    form = FORMS[name][title]
    original = launch_counts(name, "original_float16" if form.is_float16 else "original")
    assert max(launch_counts(name, title) - original) <= form.extra_launches
