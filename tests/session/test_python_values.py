"""Lists, scalars and maps in a feed: a float may round, and whatever else would change is refused."""

from decimal import Decimal

import ml_dtypes
import numpy as np
import onnx
import pytest

from onnx_gpu import InvalidArgument
from tests.support import CPU, on_both_providers, open_session, parse_model

FLOAT32_MAX = float(np.finfo(np.float32).max)


def echo(element, values, provider=CPU):
    model = parse_model(f"g ({element}[] x) => ({element}[] y) {{ y = Identity (x) }}", opset=23)
    return open_session(model, provider).run(None, {"x": values})[0].tolist()


@on_both_providers
@pytest.mark.parametrize(
    ("element", "values", "want"),
    [
        ("uint64", [2**63 + 1, 1], [2**63 + 1, 1]),
        ("uint64", ([2**64 - 1], (True,)), [[2**64 - 1], [1]]),
        ("int64", [2**53 + 1, 1.0], [2**53 + 1, 1]),
        ("int64", [np.uint64(2**63 - 1), -(2**63)], [2**63 - 1, -(2**63)]),
        ("int64", [np.int64([2**53 + 1]), np.float32([2])], [[2**53 + 1], [2]]),
        ("int64", [np.array(2**53 + 1), np.array(2.0)], [2**53 + 1, 2]),
        ("int32", [ml_dtypes.bfloat16(2), 257], [2, 257]),
    ],
)
def test_an_integer_keeps_every_bit(provider, element, values, want):
    assert echo(element, values, provider) == want


@pytest.mark.parametrize(
    ("element", "values", "want"),
    [
        ("float", [2**53 + 2**29 + 1, -(2**53) - 2**29 - 1, 0.5], [2**53 + 2**30, -(2**53) - 2**30, 0.5]),
        ("float", [2**70 + 2**46 + 1, 2**70 + 2**46], [2**70 + 2**47, 2**70]),
        ("double", [2**70 + 1, Decimal("0.1")], [2**70, 0.1]),
        ("float", [3.4028235e38, -np.inf, 1e-60], [FLOAT32_MAX, -np.inf, 0]),
        ("float16", [65519, np.nan], [65504, np.nan]),
        ("float4e2m1", [6.2], [6]),
        ("complex64", [1j, 2], [1j, 2]),
        ("float", [[], []], [[], []]),
        ("int64", [], []),
    ],
)
def test_a_float_is_rounded_once(element, values, want):
    np.testing.assert_equal(echo(element, values), want)


@pytest.mark.parametrize(
    ("element", "values", "example"),
    [
        ("int64", [1, 2**63], 2**63),
        ("int64", [2.0**63], "9.223"),
        ("int64", [1, np.nan], "nan"),
        ("int64", [np.inf], "inf"),
        ("uint64", [2**63, -1], -1),
        ("uint64", [2**64], 2**64),
        ("uint8", [np.int64([256])], 256),
        pytest.param("int8", [10**5000], r"10+\.\.\.", id="long"),
        ("bool", [2], 2),
        ("float", [1e39], r"1e\+39"),
        pytest.param("double", [10**400], "1000", id="beyond-float64"),
        ("float16", [65520], 65520),
        ("bfloat16", [3.4e38], "3.4e"),
        ("float8e4m3fn", [1000], 1000),
        ("float8e4m3fn", [np.inf], "inf"),
        ("float4e2m1", [100], 100),
        ("float4e2m1", [np.nan], "nan"),
        ("complex64", [1e39j], r"1e\+39"),
    ],
)
def test_a_number_out_of_range_is_named(element, values, example):
    with pytest.raises(InvalidArgument, match=rf"'x' has values that \w+ cannot hold, such as {example}"):
        echo(element, values)


@pytest.mark.parametrize(
    ("element", "values", "message"),
    [
        ("string", ["a", None], "None is no string"),
        ("string", [["a"], [1]], "1 is no string"),
        ("string", 1.5, "1.5 is no string"),
        ("string", [["a"], ["b", "c"]], r"\['a'\] is no string"),
        ("string", np.array(["a", None]), "None is no string"),
        ("string", np.array(["a", np.nan], object), "nan is no string"),
        ("string", np.array(["a", None], np.dtypes.StringDType(na_object=None)), "None is no string"),
        ("float", [1, None], "None is no number"),
        ("int64", [1, "2"], "'2' is no number"),
        ("int64", np.array([1], object), "has element type object"),
    ],
)
def test_a_value_of_another_kind_is_named(element, values, message):
    with pytest.raises(InvalidArgument, match=message):
        echo(element, values)


def test_every_form_of_a_string():
    assert echo("string", ["a\0", "é".encode(), np.str_("c"), np.array("d")]) == ["a\0", "é", "c", "d"]


def test_the_tensors_of_a_sequence():
    model = parse_model("g (seq(uint64[n]) x) => (y) { y = ConcatFromSequence <axis = 0> (x) }")
    assert open_session(model, CPU).run(None, {"x": [[2**63 + 1, 1], [2]]})[0].tolist() == [2**63 + 1, 1, 2]


def vectorize(key, element, given):
    vocabulary = 'string_vocabulary = ["a", "b"]' if key == "string" else "int64_vocabulary = [1, 2]"
    node = f"y = ai.onnx.ml.DictVectorizer <{vocabulary}> (x)"
    model = parse_model(f"g (map({key}, {element}) x) => ({element}[1, 2] y) {{ {node} }}")
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 1))
    return open_session(model, CPU).run(None, {"x": given})[0].tolist()


def test_a_map():
    assert vectorize("string", "int64", {"a": 2**53 + 1, b"b": 1.0}) == [[2**53 + 1, 1]]
    assert vectorize("int64", "float", {}) == [[0, 0]]


@pytest.mark.parametrize(
    ("key", "element", "given", "message"),
    [
        ("string", "int64", {"a": 1.5}, "values that int64 cannot hold"),
        ("string", "float", {"a": None}, "None is no number"),
        ("string", "float", {"a": [1, 2]}, "values that are not scalars"),
        ("string", "float", {1: 1}, "keys that form no tensor .1 is no string"),
        ("int64", "float", {"1": 1}, "keys that form no tensor"),
        ("int64", "string", {1: None}, "None is no string"),
    ],
)
def test_a_wrong_map(key, element, given, message):
    with pytest.raises(InvalidArgument, match=message):
        vectorize(key, element, given)
