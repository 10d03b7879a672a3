"""A plan is plain data, and follows from its arguments alone."""

import dataclasses

import numpy as np
import pytest

from onnx_gpu.errors import InvalidArgument
from onnx_gpu.providers.cuda.fusion.kernels import FusedKernel
from onnx_gpu.providers.cuda.libraries.calls import GemmCall
from onnx_gpu.providers.cuda.planning.plain_data import from_bytes, to_bytes
from onnx_gpu.providers.cuda.planning.plan import generate, lower
from onnx_gpu.providers.cuda.running import planner
from tests.cuda import small_models
from tests.cuda.small_models import cuda_part, encoder, encoder_feed, image_feed, residual_network
from tests.support import CUDA, assert_same, open_session, parse_model, random_array

pytestmark = pytest.mark.cuda

LINEAR = "g (float[n, 8] x) => (y) { p = MatMul(x, w) y = Sigmoid(p) }"
LOOKUP = "g (float[n, 8] x, int64[m] ids) => (y) { [lookup] y = Gather(x, ids) }"
SIZE_IN_FLOATS = """g (float[n, 8] x) => (y, size) {
    rows = Shape<end = 1>(x) real = Cast<to = 1>(rows) part = Mul(real, share) up = Ceil(part) size = Cast<to = 7>(up)
    y = Slice(x, zero, size) }"""
RANDOM = "g (float[n, 8] x) => (y) { noise = RandomUniformLike<seed = 3.0>(x) y = Add(x, noise) }"
COUNTED = "g (float[n, 8] x) => (y) { found = Greater(x, share) at = NonZero(found) y = Neg(at) }"
LOOPED = """g (float[n, 8] x) => (y) { y = Loop<body = body (int64 i, bool go, float[n, 8] h) => (bool on, next) {
    on = Identity(go) p = MatMul(h, w) step = Cast<to = 1>(i) next = Add(p, step) }>(trips, "", x) }"""
ROWS = [{"x": random_array((rows, 8))} for rows in (6, 11, 6)]


def model_of(text):
    return parse_model(text, w=random_array((8, 8)), share=np.float32(0.4), zero=[0], trips=3)


def decoder_feed(past):
    cache = random_array((2, small_models.HEADS // 2, past, small_models.WIDTH // small_models.HEADS))
    return {
        "ids": np.ones((2, 1), np.int64),
        "mask": np.ones((2, past + 1), np.int64),
        "past_k": cache,
        "past_v": cache,
    }


CASES = {
    "encoder": (encoder, [encoder_feed(2, 9), encoder_feed(3, 17)], {}),
    "float16": (encoder, [encoder_feed(2, 9), encoder_feed(3, 17)], {"precision": "fp16"}),
    "convolutions": (residual_network, [image_feed(2), image_feed(1, 9, 9)], {}),
    "decoder": (small_models.decoder, [decoder_feed(5), decoder_feed(6)], {}),
    "size in floats": (lambda: model_of(SIZE_IN_FLOATS), ROWS, {}),
    "random": (lambda: model_of(RANDOM), ROWS, {}),
    "size from data": (lambda: model_of(COUNTED), ROWS, {}),
    "loop": (lambda: model_of(LOOPED), ROWS, {}),
}


def pass_plans_through_json(monkeypatch):
    texts = []

    def generate_by_way_of_json(graph):
        texts.append(to_bytes(generate(graph)))
        return from_bytes(texts[-1])

    monkeypatch.setattr(planner, "generate", generate_by_way_of_json)
    return texts


def arguments_of_each_lowering(monkeypatch):
    calls = []
    monkeypatch.setattr(planner, "lower", lambda *arguments: calls.append(arguments) or lower(*arguments))
    return calls


@pytest.mark.parametrize(("model", "feeds", "options"), CASES.values(), ids=CASES)
def test_a_plan_from_json_runs_as_the_original_does_at_other_sizes_too(monkeypatch, model, feeds, options):
    original = open_session(model(), CUDA, **options)
    expected = [original.run(None, feed) for feed in feeds]
    texts = pass_plans_through_json(monkeypatch)
    restored = open_session(model(), CUDA, **options)
    assert_same([restored.run(None, feed) for feed in feeds], expected, rtol=0, atol=0)
    assert restored.explain() == original.explain()
    assert len(texts) == cuda_part(restored)["lowerings"] > 0


def test_a_plan_from_json_names_the_node_that_met_a_bad_index(monkeypatch):
    pass_plans_through_json(monkeypatch)
    with pytest.raises(InvalidArgument, match=r"'lookup'.*\[6, 8\]"):
        open_session(model_of(LOOKUP), CUDA).run(None, ROWS[0] | {"ids": np.array([1, 9])})


@pytest.mark.parametrize(("model", "feeds", "options"), CASES.values(), ids=CASES)
def test_the_same_arguments_give_the_same_plan_whatever_came_between(monkeypatch, model, feeds, options):
    texts, calls = pass_plans_through_json(monkeypatch), arguments_of_each_lowering(monkeypatch)
    session = open_session(model(), CUDA, **options)
    for feed in feeds:
        session.run(None, feed)
    assert [to_bytes(generate(lower(*arguments))) for arguments in reversed(calls)] == texts[::-1]
    for segment, *_ in calls:
        values = (*segment.inputs, *segment.outputs)
        assert not any(key.startswith("cuda.") for value in values for key in value.meta)


def test_one_can_stop_after_each_stage_and_look(monkeypatch):
    calls = arguments_of_each_lowering(monkeypatch)
    open_session(model_of(LINEAR), CUDA).run(None, ROWS[0])
    graph = lower(*calls[0])
    assert [type(step) for step in graph.builder.steps] == [FusedKernel, GemmCall, FusedKernel]
    plan = generate(graph)
    assert [step.work.name for step in plan.steps] == ["map_kernel", "cublaslt_gemm", "map_kernel"]
    assert [node.op_type for node in plan.steps[-1].nodes] == ["Sigmoid"] and "exp(" in plan.kernels[-1].source.text
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.steps = ()
