"""Normalisations."""

import numpy as np

from tests.operators.node_cases import HALF_TYPES, case, cases, floats
from tests.support import random_array as rand

X = rand((2, 4, 3, 5))
SCALE, BIAS, MEAN = (rand((4,), seed=seed) for seed in range(3))
VARIANCE = np.abs(rand((4,), seed=3)) + 0.1
STATISTICS = (SCALE, BIAS, MEAN, VARIANCE)


def standardized(x, axes, epsilon=1e-5):
    x = x.astype(float)
    return ((x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)).astype(np.float32)


@cases(
    case("LayerNormalization", X, rand((5,)), rand((5,), seed=1)),
    case("LayerNormalization", X, rand((3, 5)), axis=2, epsilon=0.1, outputs=3),
    case("LayerNormalization", X, np.float32(2), axis=0, want=2 * standardized(X, (0, 1, 2, 3))),
    *(
        case("LayerNormalization", (rand((3, 130)) * 300).astype(half), rand((130,), half), rand((130,), half, 1))
        for half in HALF_TYPES
    ),
    case("LayerNormalization", floats(10000, 10001), floats(1, 1), epsilon=0.0, want=floats(-1, 1)),
    case(
        "LayerNormalization",
        np.float16([[1, 3]]),
        np.float16([1, 1]),
        epsilon=0.0,
        want=(np.float16([[-1, 1]]), np.float32([[2]]), np.float32([[1]])),
    ),
    case("LayerNormalization", rand((0, 5)), rand((5,))),
    case("LayerNormalization", X, rand((4,)), error="does not broadcast"),
    case("LayerNormalization", X, rand((5,)), axis=4, error="axis 4 is out of range"),
    *(case("BatchNormalization", X, *STATISTICS, opset=opset, epsilon=0.01) for opset in (7, 9, 15)),
    case("BatchNormalization", X[:, :, 0, 0], *STATISTICS),
    case("BatchNormalization", X.astype(np.float16), *STATISTICS),
    case("BatchNormalization", X, *(np.abs(rand((4, 3, 5), seed=seed)) + 0.1 for seed in range(4)), opset=7, spatial=0),
    case(
        "BatchNormalization", floats(1, 3), floats(2), floats(1), floats(1), floats(4), epsilon=0.0, want=floats(1, 3)
    ),
    case("BatchNormalization", X, *STATISTICS, training_mode=1, momentum=0.7, outputs=3),
    case("BatchNormalization", X, SCALE[:3], *STATISTICS[1:], error="each of 4 channels"),
)
def test_layer_and_batch_normalization(node, provider):
    node.check(provider)


@cases(
    case("RMSNormalization", X, rand((3, 5)), axis=-2, opset=23),
    case("RMSNormalization", np.float16([300, -300]), np.float16([1, 2]), opset=23, want=np.float16([1, -2])),
    case("InstanceNormalization", X, SCALE, BIAS, atol=1e-5),
    case("InstanceNormalization", X[:, :, 0].astype(np.float16), SCALE.astype(np.float16), BIAS.astype(np.float16)),
    case("InstanceNormalization", X, SCALE, BIAS[:2], error="each of 4 channels"),
    case("GroupNormalization", X, SCALE, BIAS, num_groups=2, atol=1e-5),
    case(
        "GroupNormalization",
        X,
        floats(1, 2),
        floats(0, 0),
        num_groups=2,
        opset=18,
        want=(standardized(X.reshape(2, 2, -1), 2) * floats([1], [2])).reshape(X.shape),
    ),
    case("GroupNormalization", X, SCALE, BIAS, num_groups=3, error="does not divide 4 channels"),
    case("MeanVarianceNormalization", X, want=standardized(X, (0, 2, 3), epsilon=0)),
    case("MeanVarianceNormalization", floats(2, 2), axes=[-1], want=floats(0, 0)),
    *(case("LpNormalization", X, p=p, axis=1) for p in (1, 2)),
    case("LpNormalization", floats(0, 0), want=floats(0, 0)),
    case("LpNormalization", X, p=3, error="p must be 1 or 2"),
    case("LRN", X, size=3, alpha=0.5, beta=0.6, bias=2.0),
    case(
        "LRN",
        floats(1, 2, 3).reshape(1, 3, 1),
        size=2,
        alpha=2.0,
        beta=1.0,
        bias=0.0,
        want=floats(1 / 5, 2 / 13, 3 / 9).reshape(1, 3, 1),
    ),
)
def test_other_normalization(node, provider):
    node.check(provider)
