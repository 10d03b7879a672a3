"""Decodes TfIdfVectorizer's pool of n-grams."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onnx_gpu.operators.inputs import one_of


class Grams(NamedTuple):
    """The pool's n-grams of one length, a row of tokens for each, and the output column that counts each."""

    tokens: NDArray[np.int64]
    columns: NDArray[np.int64]


class Vectorizer(NamedTuple):
    mode: str
    min_gram_length: int
    max_gram_length: int
    max_skip_count: int
    ngram_counts: Sequence[int]
    ngram_indexes: Sequence[int]
    pool_int64s: Sequence[int] = ()
    pool_strings: Sequence[str] = ()
    weights: Sequence[float] = ()

    def check(self, rank: int) -> None:
        one_of("mode", self.mode, "TF", "IDF", "TFIDF")
        if rank not in (1, 2) or not 1 <= self.min_gram_length <= self.max_gram_length or self.max_skip_count < 0:
            raise ValueError("the input must have rank 1 or 2, the gram lengths be in order, and skips not negative")


def read_pool(pool: Sequence[int], vectorizer: Vectorizer) -> tuple[list[Grams], NDArray[Any]]:
    """The n-grams of each length that is counted and has any, and the weight of each output column."""
    starts, columns, weights = vectorizer.ngram_counts, vectorizer.ngram_indexes, vectorizer.weights
    if min(columns, default=0) < 0 or len(weights) not in (0, len(columns)):
        raise ValueError("ngram_indexes cannot be negative, and weights must be as many")
    tables, seen = [], 0
    for length, (start, end) in enumerate(zip(starts, [*starts[1:], len(pool)], strict=True), 1):
        if not 0 <= start <= end <= len(pool) or (end - start) % length:
            raise ValueError(f"ngram_counts does not divide the pool into grams of length {length}")
        tokens = np.array(pool[start:end], np.int64).reshape(-1, length)
        if seen + len(tokens) > len(columns):
            raise ValueError("ngram_indexes must have a column for every n-gram of the pool")
        if tokens.size and vectorizer.min_gram_length <= length <= vectorizer.max_gram_length:
            tables.append(Grams(tokens, np.array(columns[seen : seen + len(tokens)], np.int64)))
        seen += len(tokens)
    factors = np.ones(max(columns, default=-1) + 1, np.float32)
    factors[list(columns)] = weights or 1
    return tables, factors
