"""Each way of spelling attention is one kernel, and a look-alike is left alone or still right."""

import numpy as np
import pytest

from tests.cuda.small_models import cuda_part, launch_names
from tests.support import CPU, CUDA, assert_same, open_session, parse_model, random_array

pytestmark = pytest.mark.cuda

BATCH, HEADS, LENGTH, SIZE = 2, 4, 19, 8
LOWEST = np.finfo(np.float32).min
CONSTANTS = {
    **{name: np.float32(value) for name, value in {"zero": 0, "one": 1, "half": 0.5, "cap": 3, "filler": -1e4}.items()},
    "lowest": LOWEST,
    "hidden": np.float32(-np.inf),
    "per_key": random_array((LENGTH,)),
    "per_depth": random_array((SIZE,)),
    "per_head": random_array((HEADS, LENGTH, LENGTH)),
    "folded": [BATCH * HEADS, LENGTH, -1],
    "unfolded": [BATCH, HEADS, LENGTH, -1],
    "transposed": [BATCH, HEADS, SIZE, LENGTH],
    "last": [-1],
    "third": [2],
    "second": [1],
    "first": [0],
    "pairs": [BATCH, 2, 2, LENGTH, SIZE],
}
KEYS = "kt = Transpose <perm = [0, 1, 3, 2]> (k)"
SCORES = f"{KEYS}  s = MatMul (q, kt)"
MIX = "y = MatMul (p, v)"
WITHOUT_NAN = "w = Softmax (m)  bad = IsNaN (w)  p = Where (bad, zero, w)"


def feed_of(dtype=np.float32):
    """The second row of the batch has a query from which every key is hidden."""
    keep = random_array((BATCH, 1, LENGTH, LENGTH), bool)
    keep[..., 0], keep[1, 0, 3] = True, False
    shape = (BATCH, HEADS, LENGTH, SIZE)
    return {"keep": keep} | {name: random_array(shape, dtype, seed) for seed, name in enumerate("qkv")}


def run(nodes, outputs="y", dtype=np.float32, tolerance=2e-5):
    element, shape = {np.float32: "float", np.float16: "float16"}[dtype], [BATCH, HEADS, LENGTH, SIZE]
    inputs = ", ".join(f"{element}{shape} {name}" for name in "qkv")
    model = parse_model(
        f"g ({inputs}, bool[{BATCH}, 1, {LENGTH}, {LENGTH}] keep) => ({outputs}) {{ {nodes} }}", **CONSTANTS
    )
    session, oracle = open_session(model, CUDA), open_session(model, CPU, optimize=False)
    assert_same(session.run(None, feed_of(dtype)), oracle.run(None, feed_of(dtype)), rtol=tolerance, atol=tolerance)
    return session


def attention_launches(session):
    return [launch for launch in cuda_part(session)["launches"] if "attention" in launch["name"]]


SPELLINGS = {
    "plain": f"{SCORES}  p = Softmax (s)  {MIX}",
    "scores divided": f"{SCORES}  m = Div (s, cap)  p = Softmax (m)  {MIX}",
    "queries scaled": f"{KEYS}  a = Mul (half, q)  s = MatMul (a, kt)  p = Softmax (s)  {MIX}",
    "both scaled by a root of the shape": f"""{KEYS}
        shape = Shape <start = 3> (q)  size = Cast <to = 1> (shape)  root = Sqrt (size)  factor = Div (one, root)
        a = Mul (q, factor)  b = Mul (kt, factor)  s = MatMul (a, b)  p = Softmax (s)  {MIX}""",
    "keys transposed in three steps": f"""
        flat = Reshape (k, folded)  turned = Transpose <perm = [0, 2, 1]> (flat)  kt = Reshape (turned, transposed)
        s = MatMul (q, kt)  p = Softmax (s)  {MIX}""",
    "mask times the lowest float": f"""{SCORES}
        kept = Cast <to = 1> (keep)  dropped = Sub (one, kept)  penalty = Mul (dropped, lowest)
        m = Add (s, penalty)  p = Softmax (m)  {MIX}""",
    "mask of 0 or the lowest float": f"{SCORES}  b = Where (keep, zero, lowest)  m = Add (b, s)  {WITHOUT_NAN}  {MIX}",
    "mask of 0 or minus infinity": f"{SCORES}  b = Where (keep, zero, hidden)  m = Add (s, b)  {WITHOUT_NAN}  {MIX}",
    "a hidden row that stays NaN": f"{SCORES}  m = Where (keep, s, hidden)  p = Softmax (m)  {MIX}",
    "filler written into the scores": f"{SCORES}  m = Where (keep, s, filler)  p = Softmax (m)  {MIX}",
    "bias for each key": f"{SCORES}  m = Add (s, per_key)  p = Softmax (m)  {MIX}",
    "capped, with a bias for each head": f"""{SCORES}
        a = Div (s, cap)  t = Tanh (a)  c = Mul (t, cap)  m = Add (c, per_head)  p = Softmax (m)  {MIX}""",
    "heads folded into the batch": """
        fq = Reshape (q, folded)  fk = Reshape (k, folded)  fv = Reshape (v, folded)
        kt = Transpose <perm = [0, 2, 1]> (fk)  s = MatMul (fq, kt)
        wide = Reshape (s, unfolded)  m = Where (keep, wide, filler)  flat = Reshape (m, folded)
        p = Softmax (flat)  y = MatMul (p, fv)""",
    "einsum": """
        s = Einsum <equation = "bhid,bhjd->bhij"> (q, k)  p = Softmax (s)
        y = Einsum <equation = "bhij,bhjd->bhid"> (p, v)""",
    "values first": f"""{SCORES}  p = Softmax (s)
        pt = Transpose <perm = [0, 1, 3, 2]> (p)  vt = Transpose <perm = [0, 1, 3, 2]> (v)  y = MatMul (vt, pt)""",
    "keys as rows": f"""qt = Transpose <perm = [0, 1, 3, 2]> (q)  s = MatMul (k, qt)  w = Softmax <axis = 2> (s)
        p = Transpose <perm = [0, 1, 3, 2]> (w)  {MIX}""",
    "key heads repeated": """
        k2 = Slice (k, first, third, second)  k5 = Unsqueeze (k2, third)  ke = Expand (k5, pairs)
        v2 = Slice (v, first, third, second)  v5 = Unsqueeze (v2, third)  ve = Expand (v5, pairs)
        kr = Reshape (ke, unfolded)  vr = Reshape (ve, unfolded)  kt = Transpose <perm = [0, 1, 3, 2]> (kr)
        s = MatMul (q, kt)  p = Softmax (s)  y = MatMul (p, vr)""",
    "one key head": """k1 = Slice (k, first, second, second)  v1 = Slice (v, first, second, second)
        kt = Transpose <perm = [0, 1, 3, 2]> (k1)  s = MatMul (q, kt)  p = Softmax (s)  y = MatMul (p, v1)""",
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_spelling_is_one_kernel_that_reads_its_operands_in_place(spelling):
    session = run(SPELLINGS[spelling])
    assert launch_names(session) == ["attention_kernel"]


def test_float16_with_its_softmax_in_float32():
    nodes = (
        f"{SCORES}  wide = Cast <to = 1> (s)  m = Where (keep, wide, lowest)  w = Softmax (m)  p = Cast <to = 10> (w)"
    )
    assert len(attention_launches(run(f"{nodes}  {MIX}", dtype=np.float16, tolerance=4e-3))) == 1


def test_a_mask_of_many_steps_does_not_get_the_scores_stored():
    steps = "  ".join(f"b{step + 1} = Neg (b{step})" for step in range(44))
    session = run(f"b0 = Where (keep, zero, filler)  {steps}  {SCORES}  m = Add (s, b44)  p = Softmax (m)  {MIX}")
    assert len(attention_launches(session)) == 1


LEFT_ALONE = {
    "softmax over the queries": (f"{SCORES}  p = Softmax <axis = 2> (s)  {MIX}", "y"),
    "softmax over the heads": (f"{SCORES}  p = Softmax <axis = 1> (s)  {MIX}", "y"),
    "log softmax": (f"{SCORES}  p = LogSoftmax (s)  {MIX}", "y"),
    "weights transposed": (f"{SCORES}  w = Softmax (s)  p = Transpose <perm = [0, 1, 3, 2]> (w)  {MIX}", "y"),
    "weights masked afterwards": (f"{SCORES}  w = Softmax (s)  p = Where (keep, w, zero)  {MIX}", "y"),
    "weights rounded": (f"{SCORES}  w = Softmax (s)  h = Cast <to = 5> (w)  p = Cast <to = 1> (h)  {MIX}", "y"),
    "NaN becomes one": (
        f"{SCORES}  m = Where (keep, s, hidden)  w = Softmax (m)  bad = IsNaN (w)  p = Where (bad, one, w)  {MIX}",
        "y",
    ),
    "the weights are an output": (f"{SCORES}  p = Softmax (s)  {MIX}", "y, p"),
    "the scores are an output": (f"{SCORES}  p = Softmax (s)  {MIX}", "y, s"),
    "the weights have a second reader": (f"{SCORES}  p = Softmax (s)  {MIX}  z = MatMul (p, k)", "y, z"),
    "the scores have a later reader": (f"{SCORES}  p = Softmax (s)  {MIX}  z = ReduceMax (s, last)", "y, z"),
    "scores made symmetric": (
        f"{SCORES}  t = Transpose <perm = [0, 1, 3, 2]> (s)  m = Add (s, t)  p = Softmax (m)  {MIX}",
        "y",
    ),
    "scores scaled by their own sum": (
        f"{SCORES}  total = ReduceL1 (s, last)  m = Div (s, total)  p = Softmax (m)  {MIX}",
        "y",
    ),
}


@pytest.mark.parametrize("case", LEFT_ALONE)
def test_a_look_alike_is_left_alone(case):
    assert not attention_launches(run(*LEFT_ALONE[case], tolerance=1e-4))


STILL_RIGHT = {
    "queries scaled for each depth": f"{KEYS}  a = Mul (q, per_depth)  s = MatMul (a, kt)  p = Softmax (s)  {MIX}",
    "divided by the keys": f"{KEYS}  e = Exp (kt)  b = Div (half, e)  s = MatMul (q, b)  p = Softmax (s)  {MIX}",
    "values scaled": f"{SCORES}  p = Softmax (s)  b = Mul (v, cap)  y = MatMul (p, b)",
    "scores rectified": f"{SCORES}  m = Relu (s)  p = Softmax (m)  {MIX}",
    "scores of two products": f"{SCORES}  t = MatMul (v, kt)  m = Add (s, t)  p = Softmax (m)  {MIX}",
    "only the keys are shared": f"""k1 = Slice (k, first, second, second)  kt = Transpose <perm = [0, 1, 3, 2]> (k1)
        s = MatMul (q, kt)  p = Softmax (s)  {MIX}""",
    "key heads tiled, not repeated": """
        k2 = Slice (k, first, third, second)  kr = Concat <axis = 1> (k2, k2)
        v2 = Slice (v, first, third, second)  vr = Concat <axis = 1> (v2, v2)
        kt = Transpose <perm = [0, 1, 3, 2]> (kr)  s = MatMul (q, kt)  p = Softmax (s)  y = MatMul (p, vr)""",
    "one head for all": f"{SCORES}  one_head = Slice (s, first, second, second)  p = Softmax (one_head)  {MIX}",
}


@pytest.mark.parametrize("case", STILL_RIGHT)
def test_a_variation_is_still_right(case):
    run(STILL_RIGHT[case], tolerance=1e-4)


def test_memory_grows_with_the_length_and_not_with_its_square():
    shape = "float[1, 2, length, 8]"
    model = parse_model(f"g ({shape} q, {shape} k, {shape} v) => (y) {{ {SPELLINGS['plain']} }}")
    session = open_session(model, CUDA)
    short, long = (
        cuda_part(session)["memory"]["peak_live_bytes"]
        for length in (64, 128)
        if session.run(None, dict.fromkeys("qkv", random_array((1, 2, length, 8))))
    )
    assert long == 2 * short


@pytest.mark.parametrize(
    "nodes",
    [
        f"{SCORES}  w = Softmax (s)  p = Cast <to = 1> (w)  u = Cast <to = 1> (v)  y = MatMul (p, u)",
        f"{KEYS}  a = Cast <to = 1> (q)  b = Cast <to = 1> (kt)  s = MatMul (a, b)  w = Softmax (s)"
        f"  p = Cast <to = 10> (w)  {MIX}",
    ],
    ids=["the second", "the first"],
)
def test_float16_with_one_product_widened(nodes):
    assert launch_names(run(nodes, dtype=np.float16, tolerance=6e-3)) == ["attention_kernel"]


def test_values_that_need_float32_are_not_narrowed():
    nodes = f"{SCORES}  w = Softmax (s)  p = Cast <to = 1> (w)  u = Cast <to = 1> (v)"
    assert not attention_launches(
        run(f"{nodes}  huge = Exp (u)  y = MatMul (p, huge)", dtype=np.float16, tolerance=6e-3)
    )


def test_a_scale_that_keeps_the_product_in_range_stays_on_its_operand():
    nodes = f"{KEYS}  a = Mul (q, tiny)  b = Mul (kt, tiny)  s = MatMul (a, b)  p = Softmax (s)  {MIX}"
    model = parse_model(
        f"g (float[1, 1, 9, 8] q, float[1, 1, 9, 8] k, float[1, 1, 9, 8] v) => (y) {{ {nodes} }}",
        tiny=np.float32(1e-20),
    )
    feed = {
        name: random_array((1, 1, 9, 8), seed=seed) * scale
        for seed, (name, scale) in enumerate({"q": 1e20, "k": 1e20, "v": 1}.items())
    }
    assert_same(open_session(model, CUDA).run(None, feed), open_session(model, CPU).run(None, feed), atol=1e-5)


@pytest.mark.parametrize("values", ["bank", "own"])
def test_keys_that_the_batch_shares_are_stored_once(values):
    nodes = "bank = Tanh (given)  kt = Transpose (bank)  s = MatMul (q, kt)  m = Add (s, bias)  p = Softmax (m)"
    inputs = "float[n, 3, 8] q, float[64, 8] given, float[n, 1, 64] bias, float[n, 64, 8] own"
    model = parse_model(f"g ({inputs}) => (y) {{ {nodes}  y = MatMul (p, {values}) }}")
    shapes = {"q": (40, 3, 8), "given": (64, 8), "bias": (40, 1, 64), "own": (40, 64, 8)}
    session, feed = open_session(model, CUDA), {name: random_array(shape) for name, shape in shapes.items()}
    assert_same(session.run(None, feed), open_session(model, CPU).run(None, feed), atol=1e-5)
    assert attention_launches(session)
    (stored,) = (launch["writes"] for launch in cuda_part(session)["launches"][:1])
    assert [region["bytes"] for region in stored] == [feed["given"].nbytes]


def test_a_head_size_that_keeps_changing_is_not_compiled_for_each_value():
    nodes = "t = Transpose <perm = [0, 2, 1]> (x)  s = MatMul (x, t)  p = Softmax (s)  y = MatMul (p, x)"
    model = parse_model(f"g (float[2, 6, n] x) => (y) {{ {nodes} }}")
    session, oracle = open_session(model, CUDA), open_session(model, CPU)
    for length in range(1, 33):
        feed = {"x": random_array((2, 6, length)) / 2}
        assert_same(session.run(None, feed), oracle.run(None, feed), atol=1e-5)
        assert attention_launches(session)
    assert cuda_part(session)["lowerings"] <= 3  # rows of whole chunks or not, and a length that broadcasts


@pytest.mark.parametrize(
    "nodes", [SPELLINGS["plain"], "y = Attention <scale = 1.0> (q, k, v)"], ids=["spelt", "operator"]
)
@pytest.mark.parametrize("sizes", [[(64, 64), (32, 32), (300, 8), (43, 70)], [(32, 32), (64, 64), (56, 40)]])
def test_a_head_size_is_fused_whatever_came_before(nodes, sizes):
    inputs = "float16[1, 2, 9, size] q, float16[1, 2, 21, size] k, float16[1, 2, 21, other] v"
    model = parse_model(f"g ({inputs}) => (y) {{ {nodes} }}", opset=23)
    session, oracle = open_session(model, CUDA), open_session(model, CPU)
    for size, other in sizes:
        shapes = {"q": (1, 2, 9, size), "k": (1, 2, 21, size), "v": (1, 2, 21, other)}
        feed = {name: random_array(shape, np.float16, ord(name)) / 2 for name, shape in shapes.items()}
        assert_same(session.run(None, feed), oracle.run(None, feed), atol=8e-3)
        assert len(attention_launches(session)) == (size <= 256)
