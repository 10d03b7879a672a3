"""Random operators. Each bound on a statistic is over five standard errors wide, and every sequence is seeded."""

import math

import numpy as np
import pytest
from onnx import TensorProto

from onnx_gpu.operators.randomness import set_seed
from tests.operators.node_cases import HALF_TYPES, INF, case, cases, floats
from tests.support import (
    assert_same,
    node_model,
    on_both_providers,
    open_session,
    parse_model,
    run_node,
)
from tests.support import random_array as rand

COUNT = 4000
ONES = np.ones(COUNT, np.float32)

DRAWS = {
    "RandomNormal": ([], {"shape": [64]}),
    "RandomUniform": ([], {"shape": [64]}),
    "RandomNormalLike": ([ONES[:64]], {}),
    "RandomUniformLike": ([ONES[:64]], {}),
    "Bernoulli": ([ONES[:64] / 2], {}),
    "Multinomial": ([np.zeros((1, 4), np.float32)], {"sample_size": 64}),
    "Dropout": ([ONES[:64], np.float32(0.5), np.True_], {}),
}


def first_runs(model, feed, provider, count=4):
    session = open_session(model, provider)
    return [session.run(None, feed)[0].tobytes() for _ in range(count)]


@on_both_providers
@pytest.mark.parametrize("op_type", DRAWS)
def test_runs_differ_and_a_seed_repeats_their_sequence(provider, op_type):
    inputs, attributes = DRAWS[op_type]
    seed = 7 if op_type == "Dropout" else 7.0
    model, feed = node_model(op_type, inputs, constant=range(len(inputs)), seed=seed, **attributes)
    runs = first_runs(model, feed, provider)
    assert len(set(runs)) == len(runs)
    assert first_runs(model, feed, provider) == runs


@on_both_providers
def test_the_process_seed_decides_for_nodes_without_their_own(provider):
    model = parse_model("""g () => (float[32] y) {
        a = RandomNormal <shape = [32]> ()  b = RandomNormal <shape = [32]> ()  y = Sub(a, b)
    }""")
    sequences = []
    for seed in (1, 1, 2, None, None):
        set_seed(seed)
        try:
            sequences.append(first_runs(model, {}, provider, count=2))
        finally:
            set_seed(None)
    assert sequences[0] == sequences[1]
    assert len({run for sequence in sequences for run in sequence}) == 8


@on_both_providers
@pytest.mark.parametrize("dtype", [np.dtype(np.float32), np.dtype(np.float64), *HALF_TYPES], ids=str)
def test_uniform_fills_its_half_open_range(provider, dtype):
    (values,) = run_node(provider, "RandomUniformLike", [ONES.astype(dtype)], low=2.0, high=4.0, seed=1.0, opset=22)
    assert (values.dtype, values.shape) == (dtype, (COUNT,))
    values = values.astype(float)
    assert 2 <= values.min() < 2.05 and 3.95 < values.max() < 4
    assert values.mean() == pytest.approx(3, abs=0.05)


@on_both_providers
def test_normal_has_its_mean_and_scale(provider):
    (values,) = run_node(
        provider, "RandomNormalLike", [ONES.astype(np.int32)], mean=5.0, scale=2.0, dtype=TensorProto.DOUBLE, seed=1.0
    )
    assert values.dtype == np.float64
    assert (values.mean(), values.std()) == pytest.approx((5, 2), abs=0.17)
    assert np.mean(np.abs(values - 5) < 2) == pytest.approx(0.683, abs=0.04)


@on_both_providers
def test_bernoulli_follows_each_probability(provider):
    (values,) = run_node(provider, "Bernoulli", [floats([0], [0.2], [1]) * ONES], dtype=TensorProto.BOOL, seed=1.0)
    assert values.dtype == np.bool_
    assert values.mean(1).tolist() == [0, pytest.approx(0.2, abs=0.04), 1]


@on_both_providers
def test_multinomial_takes_log_probabilities(provider):
    logits = floats([-INF, 1000, -INF, 1000 + math.log(3), -INF], [0, -INF, -INF, -INF, 0])
    (classes,) = run_node(provider, "Multinomial", [logits], sample_size=COUNT, seed=1.0)
    assert (classes.dtype, classes.shape) == (np.int32, (2, COUNT))
    shares = np.array([np.bincount(each, minlength=5) for each in classes]) / COUNT
    assert_same(shares, np.float64([[0, 0.25, 0, 0.75, 0], [0.5, 0, 0, 0, 0.5]]), rtol=0.15, atol=0)


@on_both_providers
def test_dropout_in_training_scales_what_its_mask_keeps(provider):
    x = rand((COUNT,))
    y, mask = run_node(provider, "Dropout", [x, np.float32(0.75), np.True_], outputs=2, seed=1)
    assert mask.mean() == pytest.approx(0.25, abs=0.04)
    assert_same(y, x * mask * 4)


@cases(
    case("Dropout", floats(1, 2), np.float32(0.9), want=(floats(1, 2), np.array([True, True]))),
    case("Dropout", floats(1, 2), np.float32(0.9), np.False_, want=floats(1, 2)),
    case("Dropout", floats(1, 2), opset=7, ratio=0.9, want=(floats(1, 2), floats(1, 1))),
    case("Dropout", floats(1, 2), np.float32(1), np.True_, error="ratio must be"),
    case("Multinomial", np.zeros((1, 0), np.float32), error="at least one class"),
)
def test_what_does_not_depend_on_the_draw(node, provider):
    node.check(provider)
