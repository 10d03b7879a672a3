"""Each spelling of a norm, of GELU and of the rotary embedding is one kernel. A look-alike is still right."""

import numpy as np
import pytest

from tests.cuda.small_models import launch_names
from tests.support import CPU, CUDA, assert_same, open_session, parse_model, random_array

pytestmark = pytest.mark.cuda

SHAPE = (2, 12, 5, 8)
NUMBERS = {
    "one": 1,
    "two": 2,
    "three": 3,
    "half": 0.5,
    "eighth": 0.125,
    "tiny": 1e-5,
    "root": 2**0.5,
    "cubic": 0.044715,
}
CONSTANTS = {
    **{name: np.float32(value) for name, value in NUMBERS.items()},
    **{name: random_array((8,), seed=seed) for seed, name in enumerate(["gain", "shift"])},
    **{name: random_array((12,), seed=seed) for seed, name in enumerate(["gains", "shifts"])},
    **{name: random_array((5, 8), seed=seed) for seed, name in enumerate(["cos", "sin"])},
    "planes": random_array((12, 1, 1)),
    "ones": np.ones(3, np.float32),
    "zeros": np.zeros(3, np.float32),
    "angles": random_array((2, 5, 4)),
    "grouped": [0, 3, -1],
    "interleaved": [0, 4, 3, -1],
    "pairs": [0, 0, 0, -1, 2],
    "last": [-1],
    "second": [1],
}
LAYER_NORM = """mean = ReduceMean (x, last)  d = Sub (x, mean)  q = Pow (d, two)  variance = ReduceMean (q, last)
    padded = Add (variance, tiny)  deviation = Sqrt (padded)  n = Div (d, deviation)"""
GROUP_NORM = (
    """r = Reshape (x, grouped)  n = InstanceNormalization (r, ones, zeros)  s = Shape (x)  k = Reshape (n, s)"""
)

SPELLINGS = {
    "LayerNorm in nine nodes": f"{LAYER_NORM}  m = Mul (n, gain)  y = Add (m, shift)",
    "bias, residual and LayerNorm": "b = Add (x, shift)  r = Add (b, cos)  y = LayerNormalization (r, gain, shift)",
    "LayerNorm by sums and a reciprocal": """total = ReduceSum (x, last)  mean = Mul (total, eighth)  q = Mul (x, x)
        squares = ReduceSum (q, last)  second_moment = Mul (squares, eighth)  m2 = Mul (mean, mean)
        variance = Sub (second_moment, m2)  padded = Add (variance, tiny)  deviation = Sqrt (padded)
        inverse = Reciprocal (deviation)  d = Sub (x, mean)  y = Mul (d, inverse)""",
    "SkipLayerNormalization": "y = com.microsoft.SkipLayerNormalization (x, x, gain, shift, shift)",
    "RMSNorm": """q = Pow (x, two)  mean = ReduceMean (q, last)  padded = Add (mean, tiny)  root_mean = Sqrt (padded)
        inverse = Reciprocal (root_mean)  n = Mul (x, inverse)  y = Mul (gain, n)""",
    "RMSNormalization": "y = RMSNormalization (x, gain)",
    "GroupNormalization": "y = GroupNormalization <num_groups = 3> (x, gains, shifts)",
    "InstanceNormalization and SiLU": f"{GROUP_NORM}  m = Mul (k, planes)  g = Sigmoid (m)  y = Mul (m, g)",
    "GroupNorm spelt out": """r = Reshape (x, grouped)  mean = ReduceMean (r, last)  d = Sub (r, mean)  q = Mul (d, d)
        variance = ReduceMean (q, last)  deviation = Sqrt (variance)  n = Div (d, deviation)
        s = Shape (x)  k = Reshape (n, s)  y = Mul (k, planes)""",
    "GroupNorm with channels last": """t = Transpose <perm = [0, 2, 3, 1]> (x)
        y = com.microsoft.GroupNorm <groups = 3, activation = 1> (t, gains, shifts)""",
    "GELU by Erf": "a = Div (x, root)  e = Erf (a)  b = Add (e, one)  c = Mul (x, b)  y = Mul (c, half)",
    "GELU by Tanh": """c = Pow (x, three)  a = Mul (c, cubic)  b = Add (x, a)  t = Tanh (b)  g = Add (t, one)
        h = Mul (x, half)  y = Mul (h, g)""",
    "rotary halves": """low, high = Split <axis = 3, num_outputs = 2> (x)  minus = Neg (high)
        turned = Concat <axis = 3> (minus, low)  a = Mul (x, cos)  b = Mul (turned, sin)  y = Add (a, b)""",
    "rotary pairs": """p = Reshape (x, pairs)  even, odd = Split <axis = 4, num_outputs = 2> (p)  minus = Neg (odd)
        joined = Concat <axis = 4> (minus, even)  s = Shape (x)  turned = Reshape (joined, s)
        a = Mul (x, cos)  b = Mul (turned, sin)  y = Add (a, b)""",
    "RotaryEmbedding": "y = RotaryEmbedding (x, angles, angles)",
}

LOOK_ALIKES = {
    "the variance over another axis": (LAYER_NORM.replace("(q, last)", "(q, second)") + "  y = Neg (n)", "y"),
    "another power": (LAYER_NORM.replace("Pow (d, two)", "Abs (d)") + "  y = Neg (n)", "y"),
    "the mean is an output": (f"{LAYER_NORM}  y = Neg (n)", "y, mean"),
    "the difference has a second reader": (f"{LAYER_NORM}  y = Neg (n)  z = ReduceMax (d, second)", "y, z"),
    "groups that are interleaved": (
        """r = Reshape (x, interleaved)  mean = ReduceMean (r, second)  d = Sub (r, mean)  s = Shape (x)
        y = Reshape (d, s)""",
        "y",
    ),
    "a group's channels are shuffled afterwards": (
        f"""{GROUP_NORM}  four = Reshape (k, interleaved)  t = Transpose <perm = [0, 2, 1, 3]> (four)
        y = Reshape (t, s)""",
        "y",
    ),
    "the groups' result is read twice": (f"{GROUP_NORM}  e = Exp (k)  y = Add (e, x)  z = ReduceSum (e, last)", "y, z"),
}


def run(nodes, outputs="y", declared="[2, 12, 5, 8]"):
    model = parse_model(f"g (float{declared} x) => ({outputs}) {{ {nodes} }}", opset=23, **CONSTANTS)
    session, feed = open_session(model, CUDA), {"x": random_array(SHAPE)}
    assert_same(session.run(None, feed), open_session(model, CPU, optimize=False).run(None, feed), atol=1e-5)
    return session


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_spelling_is_one_kernel(spelling):
    assert len(launch_names(run(SPELLINGS[spelling], declared="[batch, 12, height, 8]"))) == 1


@pytest.mark.parametrize("case", LOOK_ALIKES)
def test_a_look_alike_is_still_right(case):
    run(*LOOK_ALIKES[case])
