"""Sequences and optionals."""

import numpy as np
import pytest

from onnx_gpu.errors import Fail, InvalidArgument
from tests.operators.node_cases import case, cases, ints
from tests.support import (
    assert_same,
    on_both_providers,
    open_session,
    parse_model,
)
from tests.support import random_array as rand

X = rand((5, 2))
PAIR = "s = SequenceConstruct(x, y)"


def run(provider, outputs, nodes, **constants):
    model = parse_model(f"g (float[N, 2] x) => ({outputs}) {{ y = Neg(x)  {nodes} }}", **constants)
    return open_session(model, provider).run(None, {"x": X})


@on_both_providers
@pytest.mark.parametrize(
    ("edit", "position", "want"),
    [
        ("SequenceInsert(s, x)", 0, [X, -X, X]),
        ("SequenceInsert(s, y, at)", 2, [X, -X, -X]),
        ("SequenceInsert(s, y, at)", -2, [-X, X, -X]),
        ("SequenceErase(s)", 0, [X]),
        ("SequenceErase(s, at)", -2, [-X]),
    ],
    ids=["append", "insert_at_end", "insert_negative", "erase_last", "erase_negative"],
)
def test_an_edit_leaves_the_original_sequence(provider, edit, position, want):
    results = run(provider, "seq(float[?, 2]) t, seq(float[?, 2]) s", f"{PAIR}  t = {edit}", at=np.int32(position))
    assert_same(results, [want, [X, -X]])


@on_both_providers
def test_reading_a_sequence(provider):
    nodes = f"""{PAIR}  last = SequenceAt(s, at)  length = SequenceLength(s)
        joined = ConcatFromSequence <axis = 1> (s)  stacked = ConcatFromSequence <axis = -1, new_axis = 1> (s)"""
    results = run(provider, "last, length, joined, stacked", nodes, at=np.int64(-1))
    assert_same(results, [-X, np.int64(2), np.hstack([X, -X]), np.stack([X, -X], -1)])


@on_both_providers
@pytest.mark.parametrize(
    ("nodes", "kind", "message"),
    [
        (f"{PAIR}  z = SequenceAt(s, two)", InvalidArgument, r"position 2 is out of range \[-2, 1\]"),
        (
            "s = SequenceEmpty()  t = SequenceErase(s)  z = SequenceLength(t)",
            InvalidArgument,
            "position -1 is out of range",
        ),
        ("s = SequenceEmpty()  z = ConcatFromSequence <axis = 0> (s)", Fail, "sequence is empty"),
        ("o = Optional <type = float[2]> ()  z = OptionalGetElement(o)", Fail, "optional is empty"),
    ],
    ids=["at", "erase", "concat", "optional"],
)
def test_a_missing_element_is_an_error(provider, nodes, kind, message):
    with pytest.raises(kind, match=message):
        run(provider, "z", nodes, two=np.int64(2))


@cases(
    case("SplitToSequence", X, axis=1, keepdims=0, want=[X[:, 0], X[:, 1]]),
    case("SplitToSequence", X, np.int64(2), keepdims=0, want=[X[:2], X[2:4], X[4:]]),
    case("SplitToSequence", X, np.int32([4, 0, 1]), want=[X[:4], X[:0], X[4:]]),
    case("SplitToSequence", X[:0], want=[]),
    case("SplitToSequence", X, np.int64(0), error="split must be positive"),
    case("SplitToSequence", X, ints(1, 1), error="does not divide 5"),
)
def test_split_to_sequence(node, provider):
    node.check(provider)


@on_both_providers
def test_optionals(provider):
    nodes = """full = Optional(y)  empty = Optional <type = float[2]> ()
        has = OptionalHasElement(full)  lacks = OptionalHasElement(empty)  got = OptionalGetElement(full)"""
    assert_same(run(provider, "has, lacks, got, empty", nodes), [np.True_, np.False_, -X, None])
