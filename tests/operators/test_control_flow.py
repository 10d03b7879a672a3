"""If, Loop, Scan and SequenceMap."""

import numpy as np
import pytest

from onnx_gpu.errors import Fail, InvalidArgument
from onnx_gpu.operators.sequences import GrowingSequence
from tests.operators.node_cases import INF, floats, ints
from tests.support import (
    assert_same,
    on_both_providers,
    open_session,
    parse_model,
    run_onnxruntime,
)
from tests.support import random_array as rand

X = rand((4, 3))

IF = """g (bool c, float[N, 3] x) => (float[?, ?] y) {
    y = If(c) <
        then_branch = yes () => (float[?, ?] a) { a = Concat <axis = 0> (x, x) },
        else_branch = no () => (float[?, ?] b) { b = Gather(x, index) }>
}"""

# Adds a row of x in each iteration, until the total's sum reaches the limit.
LOOP = """g (int64 trips, bool start, float limit, float[N, 3] x) => (float[3] total, float[?, 3] totals) {
    total, totals = Loop(%s, zeros) <body = step (i, going, before) => (more, float[3] after, float[3] seen) {
        row = Gather(x, i)
        after = Add(before, row)
        seen = Identity(after)
        sum = ReduceSum <keepdims = 0> (after)
        more = Less(sum, limit)
    }>
}"""

SCAN_BODY = """body = step (float[?] before, float[?] a, float[?] b) => (float[?] after, float[?] seen) {
    product = Mul(before, a)
    after = Add(product, b)
    seen = Neg(after)
}"""


@on_both_providers
def test_if_takes_each_branch_in_one_session(provider):
    session = open_session(parse_model(IF, index=ints(3)), provider)
    for condition in (True, False, True, False):
        results = session.run(None, {"c": np.array(condition), "x": X})
        assert_same(results, [np.vstack([X, X]) if condition else X[3:]])


@on_both_providers
def test_only_the_branch_taken_can_fail_and_its_node_is_named(provider):
    session = open_session(parse_model(IF, index=ints(9)), provider)
    with pytest.raises(InvalidArgument, match=r"\(Gather\) with input shapes \[4, 3\], \[1\]: index 9"):
        session.run(None, {"c": np.array(False), "x": X})
    assert_same(session.run(None, {"c": np.array(True), "x": X}), [np.vstack([X, X])])


@on_both_providers
@pytest.mark.parametrize(
    ("given", "trips", "start", "limit", "iterations"),
    [
        ("trips, start", 3, True, INF, 3),
        ("trips, start", 4, True, 5, 2),
        ("trips, start", 0, True, INF, 0),
        ("trips, start", -1, True, INF, 0),
        ("trips, start", 3, False, INF, 0),
        ('"", start', 0, True, 8, 3),
        ('trips, ""', 4, False, 5, 2),
    ],
)
def test_loop_ends_by_count_or_by_condition(provider, given, trips, start, limit, iterations):
    session = open_session(parse_model(LOOP % given, zeros=floats(0, 0, 0)), provider)
    feed = {"trips": np.int64(trips), "start": np.array(start), "limit": np.float32(limit), "x": np.ones_like(X)}
    totals = np.ones_like(X).cumsum(0)[:iterations]
    assert_same(session.run(None, feed), [np.full(3, iterations, np.float32), totals])


@on_both_providers
@pytest.mark.parametrize("scans", [False, True])
def test_a_carried_value_may_change_its_shape_but_a_scanned_one_may_not(provider, scans):
    text = f"""g (int64 trips, float[N] x) => (y {", z" * scans}) {{
        y {", z" * scans} = Loop(trips, "", x) <body = step (i, going, before) => (more, after {", seen" * scans}) {{
            more = Identity(going)  after = Concat <axis = 0> (before, x)  seen = Identity(after)
        }}>
    }}"""
    session, feed = open_session(parse_model(text), provider), {"trips": np.int64(3), "x": X[0]}
    if scans:
        with pytest.raises(Fail, match=r"\(Loop\).*changes between iterations"):
            session.run(None, feed)
    else:
        assert_same(session.run(None, feed), [np.tile(X[0], 4)])


@on_both_providers
def test_nested_subgraphs_read_from_every_enclosing_graph(provider):
    model = parse_model("""g (int64 trips, float[N] x) => (seq(float[?]) rows) {
        none = SequenceEmpty()
        doubled = Add(x, x)
        rows = Loop(trips, "", none) <body = step (i, going, before) => (more, after) {
            more = Identity(going)
            scale = Cast <to = 1> (i)
            is_later = Cast <to = 9> (i)
            row = If(is_later) <
                then_branch = yes () => (float[?] a) { a = Mul(doubled, scale) },
                else_branch = no () => (float[?] b) { b = Identity(x) }>
            after = SequenceInsert(before, row)
        }>
    }""")
    results = open_session(model, provider).run(None, {"trips": np.int64(3), "x": X[0]})
    assert_same(results, [[X[0], 2 * X[0], 4 * X[0]]])


def scan_model(attributes):
    text = f"""g (float[?] start, float[?, ?] x, float[?, ?] y) => (float[?] last, float[?, ?] all) {{
        last, all = Scan(start, x, y) <num_scan_inputs = 2, {attributes} {SCAN_BODY}>
    }}"""
    return parse_model(text)


@on_both_providers
@pytest.mark.parametrize(
    ("attributes", "y"),
    [
        ("", -X),
        ("scan_input_directions = [1, 0], scan_output_directions = [1],", -X),
        ("scan_input_axes = [0, -1], scan_output_axes = [-1],", rand((3, 4))),
    ],
    ids=["plain", "directions", "axes"],
)
def test_scan(provider, attributes, y):
    model, feed = scan_model(attributes), {"start": X[0], "x": X, "y": y}
    assert_same(open_session(model, provider).run(None, feed), run_onnxruntime(model, feed))


@on_both_providers
def test_scanned_inputs_must_be_equally_long(provider):
    with pytest.raises(Fail, match="lengths of the scanned inputs differ: 4 and 2"):
        open_session(scan_model(""), provider).run(None, {"start": X[0], "x": X, "y": X[:2]})


@on_both_providers
def test_scan_of_opset_8_has_a_batch_axis_and_lengths(provider):
    text = f"""g (int64[2] lengths, float[2, 3] start, float[2, 4, 3] x) => (float[2, 3] last, float[2, 4, 3] all) {{
        last, all = Scan(lengths, start, x, x) <num_scan_inputs = 2, directions = [0, 1], {SCAN_BODY}>
    }}"""
    model, feed = parse_model(text, opset=8), {"lengths": ints(4, 2), "start": X[:2], "x": rand((2, 4, 3))}
    assert_same(open_session(model, provider).run(None, feed), run_onnxruntime(model, feed))


@on_both_providers
@pytest.mark.parametrize("length", [0, 3])
def test_sequence_map_passes_a_tensor_to_every_element(provider, length):
    model = parse_model("""g (seq(float[?, 3]) s, float[3] x) => (seq(float[?, 3]) t) {
        t = SequenceMap(s, x) <body = each (float[?, 3] a, float[3] b) => (float[?, 3] c) { c = Sub(a, b) }>
    }""")
    sequence = [X[: rows + 1] for rows in range(length)]
    results = open_session(model, provider).run(None, {"s": sequence, "x": X[0]})
    assert_same(results, [[each - X[0] for each in sequence]])


GROWING = """g (int64 trips, float[1] x) => (all, branched, lengths) {
    start = SequenceConstruct(x)
    grown, others, lengths = Loop<body = body (int64 i, bool go, seq(float[1]) s, seq(float[1]) t) => (on, s2, t2, n) {
        on = Identity(go) number = Cast<to = 1>(i) item = Add(x, number) minus = Neg(item)
        s2 = SequenceInsert(s, item)
        t1 = SequenceInsert(s, minus)
        first = SequenceAt(t1, zero)
        t2 = SequenceInsert(t1, first, one)
        n = SequenceLength(s) }>(trips, "", start, start)
    all = ConcatFromSequence<axis = 0>(grown)
    branched = ConcatFromSequence<axis = 0>(others) }"""


@on_both_providers
def test_sequences_that_grow_from_one_in_a_loop_stay_apart(provider):
    session = open_session(parse_model(GROWING, zero=0, one=1), provider)
    want = [floats(5, 5, 6, 7), floats(5, 5, 5, 6, -7), ints(1, 2, 3)]
    for _ in range(2):
        assert_same(session.run(None, {"trips": np.array(3), "x": floats(5)}), want)


@on_both_providers
def test_appending_in_a_loop_copies_no_sequence(provider, monkeypatch):
    lists, real = [], GrowingSequence.__init__
    monkeypatch.setattr(GrowingSequence, "__init__", lambda self, shared: lists.append(shared) or real(self, shared))
    text = """g (float[1] x) => (grown) { empty = SequenceEmpty()
        grown = Loop<body = body (int64 i, bool go, seq(float[1]) s) => (on, longer) {
            on = Identity(go) longer = SequenceInsert(s, x) }>(trips, "", empty) }"""
    (grown,) = open_session(parse_model(text, trips=20), provider).run(None, {"x": floats(5)})
    assert type(grown) is list and len(grown) == 20
    assert len(lists) == 21 and len(set(map(id, lists))) == 1
