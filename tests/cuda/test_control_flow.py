"""Mixtures of control flow, sequences and shape arithmetic, each against the CPU provider."""

import numpy as np
import pytest

from onnx_gpu import DeviceTensor
from tests.operators.node_cases import ints
from tests.support import CPU, CUDA, assert_same, node_model, open_session, parse_model
from tests.support import random_array as rand

pytestmark = pytest.mark.cuda

CONSTANTS = {"yes": np.True_, "one": np.int64(1), "first": ints(0), "flat": ints(-1), "table": rand((30, 12))}

# Each takes an int64 `n`, a bool `c` and a matrix `x` of 12 columns.
BODIES = {
    "a shape chosen by an If": """
        s = If(c) <then_branch = t () => (a) { own = Shape(x)  a = Mul(own, one) },
                   else_branch = f () => (b) { b = Identity(flat) }>
        e = Exp(x)  y = Reshape(e, s)""",
    "a shape from the data in one branch": """
        s = If(c) <then_branch = t () => (a) { k = ArgMax <axis = 1> (x)  m = ReduceMax(k)  a = Squeeze(m, first) },
                   else_branch = f () => (b) { b = Shape <start = 1> (x) }>
        y = ConstantOfShape(s)""",
    "a trip count chosen by an If": """
        trips = If(c) <then_branch = t () => (a) { a = Add(n, one) }, else_branch = f () => (b) { b = Mul(n, n) }>
        y = Loop(trips, yes, x) <body = l (i, g, p) => (g, q) { q = Sin(p) }>""",
    "a branch that is a constant": """
        z = If(c) <then_branch = t () => (a) { a = Identity(table) }, else_branch = f () => (b) { b = Neg(x) }>
        y = Identity(z)""",
    "Ifs within Ifs": """
        many = Greater(n, one)
        y = If(c) <
            then_branch = t () => (a) {
                e = Exp(x)
                a = If(many) <then_branch = u () => (p) { p = Add(e, x) }, else_branch = v () => (q) { q = Abs(e) }>
            },
            else_branch = f () => (b) { b = Transpose(x) }>""",
    "a loop whose trips are another's counter": """
        y = Loop(n, yes, x) <body = outer (i, g, p) => (g, q) {
            q = Loop(i, c, p) <body = inner (j, h, r) => (h, s) { k = Add(i, j)  f = Cast <to = 1> (k)  s = Add(r, f) }>
        }>""",
    "a carried position that the data moves": """
        at, y = Loop(n, yes, first, x) <body = l (i, g, start, p) => (g, end, q) {
            rows = Slice(x, first, start, first)  sums = ReduceSum(rows, first)  q = Add(p, sums)
            best = ArgMax <keepdims = 0> (x)  end = Gather(best, first)
        }>""",
    "a product in a scan": """
        start = ReduceMean <keepdims = 0> (table, first)  w = Slice(table, first, size, first)
        last, y = Scan(start, x) <num_scan_inputs = 1, body = s (h, row) => (g, seen) {
            m = MatMul(h, w)  a = Add(m, row)  g = Tanh(a)  seen = Identity(g)
        }>""",
    "a scanned counter and constant": """
        counters, tables = Loop(n, c) <body = l (i, g) => (g, int64 j, float[30, 12] t) {
            j = Add(i, one)  t = Identity(table)
        }>
        sums = ReduceSum <keepdims = 0> (tables)  floats = Cast <to = 1> (counters)  y = Add(sums, floats)""",
    "an optional sequence through a branch": """
        rows = SplitToSequence(x)
        maybe = If(c) <then_branch = t () => (a) { a = Optional(rows) },
                       else_branch = f () => (b) { b = Optional <type = seq(float[?, ?])> () }>
        has = OptionalHasElement(maybe)
        y = If(has) <then_branch = u () => (p) { got = OptionalGetElement(maybe)  p = SequenceAt(got, n) },
                     else_branch = v () => (q) { q = Neg(x) }>""",
}


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("body", BODIES)
def test_agrees_with_the_cpu_wherever_the_feeds_are(body, optimize):
    text = f"g (int64 n, bool c, float[N, 12] x) => (y) {{ size = Shape <start = 1> (x)  {BODIES[body]} }}"
    model = parse_model(text, **CONSTANTS)
    session, oracle = open_session(model, CUDA, optimize=optimize), open_session(model, CPU, optimize=False)
    for n, c, rows in ((3, True, 5), (2, False, 5), (0, True, 40), (3, True, 5)):
        feed = {"n": np.array(n), "c": np.array(c), "x": rand((rows, 12))}
        want = oracle.run(None, feed)
        assert_same(session.run(None, feed), want, atol=1e-4)
        on_device = {name: DeviceTensor.from_numpy(array) for name, array in feed.items()}
        assert_same([each.numpy() for each in session.run(None, on_device, device_outputs=True)], want, atol=1e-4)


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.float16, np.float32, np.int64], ids=lambda each: each.__name__)
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_cutting_and_joining_pieces_of_every_width(dtype, axis):
    x = rand((8, 8, 8), dtype)
    model, feed = node_model("SplitToSequence", [x, ints(3, 0, 1, 4)], axis=axis)
    (pieces,) = open_session(model, CUDA).run(None, feed, device_outputs=True)
    assert_same([piece.numpy() for piece in pieces], np.split(x, [3, 3, 4], axis))

    element = {"bool": "bool", "float32": "float"}.get(x.dtype.name, x.dtype.name)
    model = parse_model(f"g (seq({element}[?, ?, ?]) s) => (y) {{ y = ConcatFromSequence <axis = {axis}> (s) }}")
    assert_same(open_session(model, CUDA).run(None, {"s": [pieces[0].numpy(), *pieces[1:3], pieces[3].numpy()]}), [x])
