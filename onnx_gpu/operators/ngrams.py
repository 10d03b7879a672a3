"""Decodes TfIdfVectorizer's pool of n-grams."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onnx_gpu.operators.choices import one_of


class Grams(NamedTuple):
    """The pool's n-grams of one length, a row of tokens for each, and the output column that counts each."""

    tokens: NDArray[np.int64]
    columns: NDArray[np.int64]


def check_vectorizer(rank: int, mode: str, min_gram_length: int, max_gram_length: int, max_skip_count: int) -> None:
    one_of("mode", mode, "TF", "IDF", "TFIDF")
    if rank not in (1, 2) or not 1 <= min_gram_length <= max_gram_length or max_skip_count < 0:
        raise ValueError("the input must have rank 1 or 2, the gram lengths must be in order, and skips not negative")


def read_pool(
    pool: Sequence[int], starts: Sequence[int], columns: Sequence[int], weights: Sequence[float]
) -> tuple[list[Grams], NDArray[Any]]:
    """The n-grams of each length that has any, and the weight of each output column."""
    if min(columns, default=0) < 0 or len(weights) not in (0, len(columns)):
        raise ValueError("ngram_indexes cannot be negative, and weights must be as many")
    tables, seen = [], 0
    for length, (start, end) in enumerate(zip(starts, [*starts[1:], len(pool)], strict=True), 1):
        if not 0 <= start <= end <= len(pool) or (end - start) % length:
            raise ValueError(f"ngram_counts does not divide the pool into grams of length {length}")
        tokens = np.array(pool[start:end], np.int64).reshape(-1, length)
        if seen + len(tokens) > len(columns):
            raise ValueError("ngram_indexes must have a column for every n-gram of the pool")
        tables += [Grams(tokens, np.array(columns[seen : seen + len(tokens)], np.int64))] if tokens.size else []
        seen += len(tokens)
    factors = np.ones(max(columns, default=-1) + 1, np.float32)
    factors[list(columns)] = weights or 1
    return tables, factors
