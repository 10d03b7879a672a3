"""The short formulas of activations are right for every 16-bit input, and serve only results that end in 16 bits."""

import math

import ml_dtypes
import numpy as np
import pytest

from onnx_gpu.providers.cuda.codegen.kernel_text import KernelText
from tests.support import CUDA, assert_same, open_session, parse_model, random_array, run_node

pytestmark = pytest.mark.cuda

EXACT = {
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Erf": np.vectorize(math.erf),
    "Gelu": lambda x: 0.5 * x * np.vectorize(math.erfc)(-x / math.sqrt(2)),
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
}


@pytest.mark.parametrize("op_type", EXACT)
@pytest.mark.parametrize(("dtype", "atol"), [(np.float16, 2.0**-24), (ml_dtypes.bfloat16, 1e-10)])
def test_every_input_gives_the_nearest_value_or_nearly(op_type, dtype, atol):
    x = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        want = EXACT[op_type](x.astype(np.float64))
    (got,) = run_node(CUDA, op_type, [x], opset=22)
    assert_same(got.astype(np.float64), want, rtol=0.6 * float(ml_dtypes.finfo(dtype).eps), atol=atol)


@pytest.mark.parametrize(
    ("nodes", "outputs", "is_short"),
    [
        ("s = Sigmoid (x)  m = Mul (x, s)  y = Cast <to = 10> (m)", "y", True),
        ("e = Erf (x)  a = Add (e, x)  m = Mul (a, x)  y = Cast <to = 16> (m)", "y", True),
        ("s = Sigmoid (x)  y = Mul (x, s)", "y", False),
        ("g = Gelu (x)  y = Cast <to = 10> (g)", "y, g", False),
        ("s = Sigmoid (x)  g = Log (s)  y = Cast <to = 10> (g)", "y", False),
        ("g = Gelu (x)  y = Cast <to = 17> (g)", "y", False),
        ("d = Cast <to = 11> (x)  g = Sigmoid (d)  y = Cast <to = 10> (g)", "y", False),
    ],
)
def test_which_float32_activations_are_short(monkeypatch, nodes, outputs, is_short):
    kernels, finish = [], KernelText.finish
    monkeypatch.setattr(KernelText, "finish", lambda *arguments: kernels.append(finish(*arguments)) or kernels[-1])
    open_session(parse_model(f"g (float[8] x) => ({outputs}) {{ {nodes} }}"), CUDA).run(None, {"x": random_array((8,))})
    assert kernels and any("ex2.approx" in each.source.text for each in kernels) == is_short
