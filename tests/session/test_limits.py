"""Past a limit, a model is refused within 2 GB and 10 s. Below, it runs however long or wide it is."""

import functools
import re
import subprocess

import numpy as np
import pytest

from benchmarks.scaling.graphs import GRAPHS, WIDTH
from onnx_gpu import InvalidGraph, OutOfMemory
from onnx_gpu.graph import resolve
from onnx_gpu.session import executor
from tests.capped import run_module
from tests.session.oversized_models import CASES, graph, rank_doubled, steps
from tests.support import CPU, CUDA, assert_same, on_both_providers, open_session, parse_model, random_array

_MAX_MEGABYTES = 1200  # so that it was no allocation failing at the cap that spared the machine


@functools.cache
def outcomes(provider):
    lines, ending = run_module("tests.session.oversized_models", provider)
    return {name: rest for name, *rest in lines}, ending


@pytest.mark.parametrize("provider", [CPU, pytest.param(CUDA, marks=[pytest.mark.cuda, pytest.mark.slow])])
@pytest.mark.parametrize("name", CASES)
def test_an_oversized_model(name, provider):
    found, ending = outcomes(provider)
    assert name in found, ending
    (outcome, megabytes), refusal = found[name], CASES[name][1]
    assert re.match(refusal, str(outcome)) if refusal else outcome == [1, 0], outcome
    assert megabytes < _MAX_MEGABYTES


def test_the_bodies_of_operators_count_as_nodes_too(monkeypatch):
    monkeypatch.setattr(resolve, "MAX_NODES", 20)
    model = graph(f"v0 = Relu (x)  {steps('v{next} = com.microsoft.QuickGelu (v{at})', 10)}", outputs="v10")
    with pytest.raises(InvalidGraph, match="nodes once its functions are expanded"):
        open_session(model, CPU)


@pytest.mark.slow
def test_shape_inference_that_blows_up_only_leaves_the_shape_unknown():
    assert open_session(rank_doubled(), CPU).get_outputs()[0].shape == []


def test_shapes_are_inferred_once_and_only_when_asked_for(monkeypatch):
    children, run = [], subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda *given, **more: children.append(given) or run(*given, **more))
    session = open_session(graph("y = Relu (x)  z = Concat <axis = 0> (x, y)", outputs="y, z"), CPU)
    session.run(["y"], {"x": np.float32([1, 2])})
    assert [each.name for each in session.get_outputs()] == ["y", "z"] and not children
    assert [each.shape for each in session.get_outputs()] == [[2], [4]] and len(children) == 1


@on_both_providers
@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.slow
def test_graphs_deeper_and_wider_than_pythons_stack_run(name, provider):
    model, feed = GRAPHS[name](1200), {"x": random_array((2, WIDTH))}
    want = open_session(model, CPU, optimize=False).run(None, feed)
    assert_same(open_session(model, provider).run(None, feed), want, rtol=1e-4, atol=1e-4)


@on_both_providers
@pytest.mark.parametrize(("operator", "combine"), [("Concat <axis = 0>", np.concatenate), ("Sum", sum)])
def test_a_node_with_hundreds_of_inputs_keeps_their_order(operator, combine, provider):
    terms = {f"w{at}": np.float32([at, 1]) for at in range(260)}
    model = parse_model(f"g (float[2] x) => (y) {{ y = {operator} (x, {', '.join(terms)}) }}", **terms)
    x = np.float32([1, 2])
    assert_same(open_session(model, provider).run(None, {"x": x}), [combine([x, *terms.values()])])


def test_an_output_that_the_host_cannot_copy_is_our_own_error(monkeypatch):
    monkeypatch.setattr(executor._Delivery, "deliver", lambda *arguments: np.empty(1 << 48, np.uint8))
    with pytest.raises(OutOfMemory, match="host ran out of memory"):
        open_session(parse_model("g (float[1] x) => (y) { y = Neg (x) }"), CPU).run(None, {"x": random_array((1,))})
