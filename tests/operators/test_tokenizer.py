"""com.microsoft's Tokenizer, beside onnxruntime."""

import random
import sys

import numpy as np
import pytest

from onnx_gpu import errors
from tests.support import CPU, assert_same, node_model, open_session, run_onnxruntime

pytest.importorskip("onnxruntime")
pytest.importorskip("re2")


def tokenizer_model(texts, **rule):
    attributes = {"mark": 0, "mincharnum": 1, "pad_value": "#"} | rule
    return node_model("Tokenizer", [np.array(texts, object)], domain="com.microsoft", opset=1, **attributes)


def tokenize(texts, **rule):
    model, feed = tokenizer_model(texts, **rule)
    return open_session(model, CPU).run(None, feed)


@pytest.mark.parametrize(
    "texts",
    [["Élan, a b;; 42\ngo_on ", "", "x"], [["one two"], [";"]], ["", ""], [], [[], []], np.empty((0, 2))],
    ids=repr,
)
@pytest.mark.parametrize("mark", [0, 1])
@pytest.mark.parametrize(
    "rule",
    [
        {"tokenexp": "[a-zA-Z0-9_]+"},
        {"tokenexp": "([a-z])+", "mincharnum": 2},
        {"tokenexp": "."},
        {"separators": [" ", "(;|,)"]},
        {"separators": [" "], "mincharnum": 3},
        {"separators": [""]},
        {"separators": [" "], "tokenexp": "."},
    ],
    ids=repr,
)
def test_tokens(texts, mark, rule):
    assert_same(tokenize(texts, mark=mark, **rule), run_onnxruntime(*tokenizer_model(texts, mark=mark, **rule)))


@pytest.mark.parametrize(
    ("rule", "text", "tokens"),
    [
        ({"tokenexp": "[0-9]+|[0-9]+[.][0-9]+"}, "pay 3.50 now", ["3.50"]),
        ({"tokenexp": "[a-z]+|[a-z]+'[a-z]+"}, "don't stop", ["don't", "stop"]),
        ({"tokenexp": "<.+?>"}, "<a> <b>", ["<a> <b>"]),
        ({"tokenexp": "ab|bcd", "mincharnum": 3}, "abcd", ["bcd"]),
        ({"tokenexp": r"(?i)é+|\p{Greek}+"}, "Éé λόγος", ["Éé", "λόγος"]),
        ({"tokenexp": "[a-z]+$"}, "end\n", []),
        ({"separators": ["-|->"]}, "a->b-c", ["a", "b", "c"]),
        ({"separators": [r"\b"]}, "ab cd", ["b", "d"]),
    ],
)
def test_the_longest_match_wins(rule, text, tokens):
    assert tokenize([text], **rule)[0].tolist() == [tokens]
    assert run_onnxruntime(*tokenizer_model([text], **rule))[0].tolist() == [tokens]


def random_pattern(draw, depth=2):
    def term():
        if draw.random() < 0.12:
            return draw.choice(["^", "$", r"\b", r"\z", "(?i)", "(?m)", "(?s)"])
        atoms = ["a", "b", "é", " ", "1", ".", "[ab]", "[^a]", r"\w", r"\W", r"\s", r"\d", r"\pL", "[[:upper:]]"]
        atom = f"({random_pattern(draw, depth - 1)})" if depth and draw.random() < 0.2 else draw.choice(atoms)
        return atom + draw.choice(["", "", "", "", "+", "*", "?", "+?", "*?", "{2}", "{1,3}"])

    return "|".join("".join(term() for _ in range(draw.randint(1, 3))) for _ in range(draw.randint(1, 3)))


@pytest.mark.parametrize("kind", ["tokenexp", "separators"])
def test_random_patterns(kind):
    draw, with_tokens = random.Random(kind), 0
    for _ in range(150):
        texts = ["".join(draw.choices("aaabbAéÉ語😀  1.\n\v\0", k=draw.randint(0, 20))) for _ in range(8)]
        patterns = [random_pattern(draw) for _ in range(draw.randint(1, 2))]
        rule = {kind: patterns if kind == "separators" else patterns[0]}
        rule["mincharnum"] = 1 if patterns[0] == "." else draw.randint(1, 3)
        (got,), (want,) = tokenize(texts, **rule), run_onnxruntime(*tokenizer_model(texts, **rule))
        assert got.tolist() == want.tolist(), (rule, texts)
        with_tokens += want.size > 0
    assert with_tokens > 50


@pytest.mark.parametrize(
    ("text", "rule", "message"),
    [
        ("a", {"tokenexp": "(a"}, r"pattern '\(a' is not valid: missing \)"),
        ("a", {"separators": ["(?=a)"]}, "is not valid"),
        ("a", {"tokenexp": ".", "mincharnum": 2}, "mincharnum must be 1"),
        (b"\xff", {"tokenexp": "a"}, "not valid UTF-8"),
        ("é", {"tokenexp": r"\C"}, "not valid UTF-8"),
    ],
)
def test_what_onnxruntime_refuses(text, rule, message, capfd):
    with pytest.raises(errors.Fail, match=message):
        tokenize([text], **rule)
    assert capfd.readouterr().err == ""


def test_without_re2(monkeypatch):
    monkeypatch.setitem(sys.modules, "re2", None)
    with pytest.raises(errors.NotImplemented, match="pip install google-re2"):
        tokenize(["a"], tokenexp="a")
