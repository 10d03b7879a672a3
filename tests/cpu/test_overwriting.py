"""A step may write over an array that is dead, and over no other."""

import tracemalloc

import numpy as np
import pytest

from onnx_gpu.providers.cpu.lifetimes import Access, releases
from tests.support import CPU, assert_same, open_session, parse_model, run_onnxruntime
from tests.support import random_array as rand

BRANCH = "g () => (float[N, M] r) { r = Identity(t) }"

# Each computes `y` and `z` from `t`, an array that the run owns.
LOOK_ALIKES = {
    "a later reader": "y = Exp(t)  z = Neg(t)",
    "an output": "y = Exp(t)  z = Identity(t)",
    "a view that is read later": "v = Transpose(t)  y = Exp(t)  z = Neg(v)",
    "a view of a view that is an output": "v = Transpose(t)  z = Flatten <axis = 1> (v)  y = Exp(t)",
    "a view in the same step": "v = Transpose(t)  y = Sub(t, v)  z = Neg(x)",
    "a view whose base lives on": "v = Transpose(t)  y = Exp(v)  z = Neg(t)",
    "both inputs": "y = Mul(t, t)  z = Neg(x)",
    "the second input": "y = Sub(x, t)  z = Neg(x)",
    "a smaller input": "m = ReduceMean(t)  y = Sub(m, x)  z = Neg(x)",
    "a broadcast": "m = ReduceMean(t)  s = Shape(x)  v = Expand(m, s)  y = Add(v, x)  z = Relu(v)",
    "a sum of one": "v = Sum(t)  y = Exp(v)  z = Neg(t)",
    "a cast that changes nothing": "v = Cast <to = 1> (t)  y = Exp(t)  z = Neg(v)",
    "a sequence": "s = SequenceConstruct(t)  y = Exp(t)  z = ConcatFromSequence <axis = 0> (s)",
    "a branch that reads it": f"y = Exp(t)  z = If <then_branch = {BRANCH}, else_branch = {BRANCH}> (yes)",
    "a branch that returned it": f"z = If <then_branch = {BRANCH}, else_branch = {BRANCH}> (yes)  y = Exp(t)",
    "a constant": "y = Add(c, t)  z = Relu(c)",
    "a loop that reads it again": """y = Neg(x)  z = Loop <body = g (int64 i, bool go, float[N, M] a)
        => (bool on, float[N, M] b) { on = Identity(go)  e = Exp(t)  b = Add(a, e) }> (three, yes, x)""",
}


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("case", LOOK_ALIKES)
def test_an_array_that_is_still_needed_is_left_alone(case, optimize):
    pytest.importorskip("onnxruntime")
    text = f"g (float[N, M] x) => (float[A, B] y, float[C, D] z) {{ t = Sin(x)  {LOOK_ALIKES[case]} }}"
    model, x = parse_model(text, c=rand((4, 4), seed=1), yes=True, three=3), rand((4, 4))
    session, want = open_session(model, CPU, optimize=optimize), run_onnxruntime(model, {"x": x})
    earlier, later = session.run(None, {"x": x}), session.run(None, {"x": x})
    assert_same([earlier, later], [want, want])
    assert_same(x, rand((4, 4)))
    assert not any(np.shares_memory(one, other) for one in earlier for other in [x, *later])


@pytest.mark.parametrize("shape", [(), (0,), (3, 5), (300, 200)])
@pytest.mark.parametrize("op_type", ["Erf", "Gelu", "Sigmoid", "Relu", "Tanh"])
@pytest.mark.parametrize("dtype", ["float", "float16"])
def test_a_function_gives_the_same_in_place(op_type, shape, dtype):
    """The first runs on a feed, and the second on an equal array that is dead and in column-major order."""
    declared = f"{dtype}[{', '.join(map(str, shape))}]" if shape else dtype
    model = parse_model(f"""g ({declared} x) => ({declared} y, {declared} z) {{
        y = {op_type}(x)  n = Neg(x)  t = Neg(n)  z = {op_type}(t)
    }}""")
    x = rand(shape[::-1], np.float32 if dtype == "float" else np.float16).T
    assert_same(*open_session(model, CPU, optimize=False).run(None, {"x": x}), rtol=0, atol=0)


def test_a_chain_of_arithmetic_needs_one_array():
    model = parse_model("g (float[N] x) => (float[N] y) { a = Exp(x)  b = Mul(x, a)  c = Erf(b)  y = Relu(c) }")
    session, x = open_session(model, CPU), np.ones(1_000_000, np.float32)
    tracemalloc.start()
    try:
        session.run(None, {"x": x})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert x.nbytes < peak < 1.2 * x.nbytes


def test_an_array_is_spare_again_once_its_views_are_dead():
    steps = [Access([1], [2], True), Access([2], [3], False), Access([3], [4], True), Access([4, 2], [5], True)]
    assert [release.spare for release in releases(steps, kept=[5])] == [(), (), (), (0, 1)]
