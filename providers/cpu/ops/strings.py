"""Operators on text, and the n-gram counter."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_gpu.ir.types import STRING
from onnx_gpu.operators.inputs import listed, one_of
from onnx_gpu.operators.ngrams import Vectorizer, read_pool
from onnx_gpu.operators.shapes import broadcast_shapes
from onnx_gpu.providers.cpu.arrays import Array
from onnx_gpu.providers.cpu.re2_syntax import compile_re2
from onnx_gpu.providers.cpu.registry import operators
from onnx_gpu.providers.cpu.specialization import prepared


@operators.register("StringConcat")
def string_concat(x: Array, y: Array) -> Array:
    return np.add(x, y, out=np.empty(broadcast_shapes(x.shape, y.shape), STRING))


@operators.register("StringSplit")
def string_split(x: Array, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Array, Array]:
    texts = listed(x) if delimiter else [text.strip() for text in listed(x)]
    rows: list[list[str]] = [text.split(delimiter or None, maxsplit) if text else [] for text in texts]
    width = max(map(len, rows), default=0)
    pieces = np.array([row + [""] * (width - len(row)) for row in rows], STRING)
    return pieces.reshape(*x.shape, width), np.array(list(map(len, rows)), np.int64).reshape(x.shape)


@operators.register("StringNormalizer")
def string_normalizer(
    x: Array, *, case_change_action: str, is_case_sensitive: int, stopwords: Sequence[str] = (), locale: str = ""
) -> Array:
    """Case follows Unicode's own rules, whatever the `locale`."""
    one_of("case_change_action", case_change_action, "LOWER", "UPPER", "NONE")
    if x.ndim == 0 or x.shape[:-1] not in ((), (1,)):
        raise ValueError("the input must have shape [C] or [1, C]")
    compared = str if is_case_sensitive else str.lower
    change = str.lower if case_change_action == "LOWER" else str.upper if case_change_action == "UPPER" else str
    dropped = set(map(compared, stopwords))
    kept = [change(text) for text in listed(x) if compared(text) not in dropped]
    return np.array(kept or [""], STRING).reshape(*x.shape[:-1], -1)


@operators.register("RegexFullMatch")
def regex_full_match(x: Array, *, node: ir.Node, pattern: str = "") -> Array:
    expression = prepared(node, lambda: compile_re2(pattern))
    return np.array([expression.fullmatch(text) is not None for text in listed(x)], bool).reshape(x.shape)


@dataclass(frozen=True)
class _Grams:
    """The pool's n-grams of one length, as rows of token numbers viewed as single values, and sorted."""

    length: int
    keys: Array
    columns: Array


@operators.register("TfIdfVectorizer")
def tf_idf_vectorizer(x: Array, *, vectorizer: Vectorizer, node: ir.Node) -> Array:
    vectorizer.check(x.ndim)
    mode, pool = vectorizer.mode, vectorizer.pool_strings if x.dtype == STRING else vectorizer.pool_int64s
    numbers, tables, factors = prepared(node, lambda: _gram_tables(pool, vectorizer))
    tokens: Array = np.array([numbers.get(token, -1) for token in listed(x)], np.int64).reshape(np.atleast_2d(x).shape)
    counts = np.zeros((len(tokens), len(factors)), np.float32)
    for grams in tables:
        for gap in range(1, 2 if grams.length == 1 else min(vectorizer.max_skip_count + 2, tokens.shape[1])):
            _count_grams(tokens, grams, gap, counts)
    y = counts if mode == "TF" else (counts > 0) * factors if mode == "IDF" else counts * factors
    return y.reshape(*x.shape[:-1], len(factors))


def _gram_tables(pool: Sequence[int | str], vectorizer: Vectorizer) -> tuple[dict[int | str, int], list[_Grams], Array]:
    numbers = {token: number for number, token in enumerate(pool)}
    pooled, factors = read_pool([numbers[token] for token in pool], vectorizer)
    tables = []
    for grams in pooled:
        keys = _as_keys(grams.tokens)
        order = np.argsort(keys, kind="stable")
        tables.append(_Grams(grams.tokens.shape[1], keys[order], grams.columns[order]))
    return numbers, tables, factors


def _count_grams(tokens: Array, grams: _Grams, gap: int, counts: Array) -> None:
    starts = np.arange(max(tokens.shape[1] - (grams.length - 1) * gap, 0))
    keys = _as_keys(tokens[:, starts[:, None] + gap * np.arange(grams.length)])
    places = np.searchsorted(grams.keys, keys).clip(max=len(grams.keys) - 1)
    is_known = grams.keys[places] == keys
    np.add.at(counts, (np.nonzero(is_known)[0], grams.columns[places[is_known]]), 1)


def _as_keys(grams: Array) -> Array:
    return np.ascontiguousarray(grams).view(f"V{grams.shape[-1] * grams.itemsize}")[..., 0]
