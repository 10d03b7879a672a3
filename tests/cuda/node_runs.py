"""Holds the CUDA provider to the CPU provider's results for one node."""

from tests.support import CPU, CUDA, assert_same, node_model, open_session


def assert_like_cpu(op_type, *runs, rtol=1e-5, atol=1e-5, **details):
    """Each run is a list of inputs. Several share one session, with every size dynamic. Returns how the part ran."""
    model, _ = node_model(op_type, runs[0], dynamic=len(runs) > 1, **details)
    session, oracle = (open_session(model, provider, optimize=False) for provider in (CUDA, CPU))
    for inputs in runs:
        _, feed = node_model(op_type, inputs, **details)
        assert_same(session.run(None, feed), oracle.run(None, feed), rtol=rtol, atol=atol)
    return session.explain()["parts"][0]
