"""Activation functions."""

import math

import numpy as np
import scipy.special

from tests.operators.node_cases import INF, NAN, case, cases, floats, ints
from tests.support import (
    BFLOAT16,
)
from tests.support import random_array as rand

X = rand((3, 7)) * 3
EXTREME = floats(NAN, 1e4, -1e4, 0)


@cases(
    case("Relu", X, opset=7),
    case("Relu", floats(NAN, INF, -INF), want=floats(NAN, INF, 0)),
    case("Relu", np.int8([-128, 127]), want=np.int8([0, 127])),
    case("Relu", np.float32(-1)),
    case("Clip", X, opset=7, min=-1.0, max=2.0),
    case("Clip", X.astype(np.float16), opset=7, min=0.0),
    case("Clip", X),
    case("Clip", X, None, np.float32(1)),
    case("Clip", X, np.float32(0), np.float32(6), constant=(1, 2)),
    case("Clip", X, np.float32(2), np.float32(1)),
    case("Clip", floats(NAN, INF), np.float32(0), want=floats(NAN, INF)),
    case("Clip", ints(2**60, 2**60 + 2), np.int64(2**60 + 1), want=ints(2**60 + 1, 2**60 + 2)),
    case("Clip", X, floats(0, 1), error="min must have one element"),
    case("HardSigmoid", X),
    case("HardSigmoid", X.astype(BFLOAT16), opset=22, alpha=0.5, beta=0.1),
    case("HardSigmoid", EXTREME, want=floats(NAN, 1, 0, 0.5)),
    *(
        case("Gelu", X.astype(dtype), approximate=form)
        for form in ("none", "tanh")
        for dtype in (np.float32, np.float16)
    ),
    *(case("Gelu", EXTREME, approximate=form, want=floats(NAN, 1e4, 0, 0)) for form in ("none", "tanh")),
    case("Gelu", np.float64([1]), want=np.float64([(1 + math.erf(0.5**0.5)) / 2]), atol=0),
    case("Gelu", X, approximate="fast", error="approximate"),
)
def test_common_activation(node, provider):
    node.check(provider)


@cases(
    *(
        case(op, X)
        for op in ("Elu", "Selu", "HardSwish", "LeakyRelu", "Mish", "Softplus", "Softsign", "ThresholdedRelu", "Shrink")
    ),
    *(case("LeakyRelu", X, alpha=alpha) for alpha in (-0.5, 2.0)),
    case("Elu", X.astype(np.float16), alpha=2.0),
    case("Selu", X, alpha=2.0, gamma=3.0),
    case("Celu", X, alpha=2.0),
    case("Softplus", EXTREME, want=floats(NAN, 1e4, 0, math.log(2))),
    case("Mish", EXTREME, want=floats(NAN, 1e4, 0, 0)),
    case("Shrink", np.int32([-5, -1, 1, 5]), lambd=1.5, bias=1.5, want=np.int32([-3, 0, 0, 3])),
    case("Swish", X, opset=24, alpha=2.0, want=X * scipy.special.expit(2 * X)),
    case("SwiGLU", X, X + 1, opset=28, want=X * scipy.special.expit(X) * (X + 1)),
    case("GeGLU", X, X + 1, opset=29, want=X * scipy.special.ndtr(X) * (X + 1)),
    case("PRelu", X, rand((7,)) * 3),
    case("PRelu", rand((2, 3, 3)), rand((3,))),
    case("PRelu", np.int32([-2, 2]), np.int32(3), want=np.int32([-6, 2])),
    case("PRelu", -np.ones((1, 2, 2), np.float32), floats(1, 2), opset=6, want=np.float32([[[-1, -1], [-2, -2]]])),
    case("PRelu", floats(-1), floats(1, 2), want=floats(-1, -2)),
    case("PRelu", floats(1, 2, 3), floats(1, 2), error="broadcast"),
)
def test_other_activation(node, provider):
    node.check(provider)
