"""Text and images, which only the CPU provider handles."""

import io
import sys

import numpy as np
import pytest

from onnx_gpu import errors
from tests.operators.onnxruntime_oracle import assert_like_onnxruntime, random_codes
from tests.support import CPU, CUDA, assert_same, run_node


def texts(*items):
    return np.array(items, object)


def test_concat_broadcasts():
    assert_like_onnxruntime(CPU, "StringConcat", [texts(["a"], ["é"]), texts("", "x", "yz")])
    assert_like_onnxruntime(CPU, "StringConcat", [np.array("a", object)] * 2)


@pytest.mark.parametrize("attributes", [{}, {"maxsplit": 1}, {"delimiter": ","}, {"delimiter": ", ", "maxsplit": 1}])
def test_split(attributes):
    assert_like_onnxruntime(CPU, "StringSplit", [texts([" a  b, c", ""], [",,x, y, z", "  "])], outputs=2, **attributes)


def test_normalizer():
    x = texts(["Über", "The", "cat"])
    assert_same(
        run_node(CPU, "StringNormalizer", [x], stopwords=["über", "the"], case_change_action="UPPER"), [texts(["CAT"])]
    )
    assert_same(run_node(CPU, "StringNormalizer", [x], stopwords=["Über", "the"], is_case_sensitive=1), [x[:, 1:]])


@pytest.mark.parametrize(
    "pattern",
    [
        r"\w+",
        r"\pL+",
        r"[\p{Lu}\d]+\z",
        r"\P{L}*",
        r"[[:alpha:]_]+",
        r"\Qa.b\E",
        r"(?<n>\x{e9})t.",
        r"[]a[]+",
        r"(?i)AB",
        r"(?i)ÉTÉ",
        r"(?i)[à-ÿ]\w.?",
        r"(?i)[\W_]+",
        r"(?i)\P{Lu}+",
        r"[^\W\d]+",
        r"[[:^alpha:]]+",
        r"[^[:^alpha:]1]+",
        r"a\s+",
        r"a[\S]",
        r"ab$\n?",
        r"ab$\n",
        r"(?m)ab$\n",
        r"a{,2}",
        r"\B",
        r"é\bt\bé",
        r"[^]a-c]+",
        r"[\d.-]+",
        r"[a&&b|~^]+",
    ],
)
def test_patterns_are_in_re2s_syntax(pattern):
    x = texts("ab", "été", "É1", "12", "a_b", "a.b", "axb", "", "[a]", "ab\n", "a\v", "a{,2}", "k", "-1.5", "&^")
    assert_like_onnxruntime(CPU, "RegexFullMatch", [x], pattern=pattern)


def test_an_invalid_pattern():
    with pytest.raises(errors.Fail, match="is not valid"):
        run_node(CPU, "RegexFullMatch", [texts("a")], pattern="(a")


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
@pytest.mark.parametrize(
    ("provider", "as_text"), [(CPU, False), (CPU, True), pytest.param(CUDA, False, marks=pytest.mark.cuda)]
)
def test_n_grams_with_skips(mode, provider, as_text):
    x, pool = (random_codes((3, 30), np.uint8) % 4).astype(np.int64), [2, 0, 1, 2, 3, 3, 0, 1, 2]
    attributes = {"pool_strings": list(map(str, pool))} if as_text else {"pool_int64s": pool}
    attributes |= {"ngram_counts": [0, 2, 6], "ngram_indexes": [4, 0, 2, 1, 3], "weights": [1.0, 2.0, 3.0, 4.0, 5.0]}
    attributes |= {"min_gram_length": 1, "max_gram_length": 3, "max_skip_count": 2, "mode": mode}
    assert_like_onnxruntime(provider, "TfIdfVectorizer", [x.astype(str).astype(object) if as_text else x], **attributes)


def test_images_lose_their_alpha_and_a_corrupt_one_is_empty():
    image = pytest.importorskip("PIL.Image")
    pixels, file = random_codes((3, 4, 4), np.uint8), io.BytesIO()
    image.fromarray(pixels).save(file, "PNG")
    encoded = np.frombuffer(file.getvalue(), np.uint8)
    assert_same(run_node(CPU, "ImageDecoder", [encoded], pixel_format="BGR"), [pixels[..., 2::-1]])
    assert_same(run_node(CPU, "ImageDecoder", [encoded[:50]]), [np.empty((0, 0, 3), np.uint8)])


def test_without_pillow(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(errors.NotImplemented, match="pip install pillow"):
        run_node(CPU, "ImageDecoder", [np.zeros(4, np.uint8)])
