"""Compares one node on a provider with the same node in onnxruntime."""

import numpy as np

from tests.support import assert_same, node_model, open_session, run_onnxruntime

MICROSOFT = {"domain": "com.microsoft", "opset": 1}


def run_both(provider, op_type, inputs, **details):
    model, feed = node_model(op_type, inputs, **details)
    return open_session(model, provider, optimize=False).run(None, feed), run_onnxruntime(model, feed)


def assert_like_onnxruntime(provider, op_type, inputs, *, rtol=1e-4, atol=1e-5, **details):
    assert_same(*run_both(provider, op_type, inputs, **details), rtol=rtol, atol=atol)


def onnxruntime_node(op_type, inputs, **details):
    return run_onnxruntime(*node_model(op_type, inputs, **details))


def random_codes(shape, dtype, seed=0):
    """Over the type's whole range."""
    limits = np.iinfo(dtype)
    return np.asarray(
        np.random.default_rng([seed, *shape]).integers(limits.min, limits.max, shape, dtype, endpoint=True)
    )


def arrays(dtype, *values):
    return [np.array(value, dtype) for value in values]
