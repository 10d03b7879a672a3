"""TfIdfVectorizer on integer tokens. Each n-gram of the pool is looked for along each row."""

import numpy as np

from onnx_gpu.operators.ngrams import Grams, Vectorizer, read_pool
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.kernels.reductions import reduce, reduce_window
from onnx_gpu.providers.cuda.registry import operators
from onnx_gpu.providers.cuda.values.element_types import FLOAT32, INT64
from onnx_gpu.providers.cuda.values.scalars import (
    Scalar,
    all_of,
    as_index,
    cast,
    choose,
    equal,
    maximum,
    select,
    within,
)
from onnx_gpu.providers.cuda.values.tensor import Coordinates, Tensor, define, from_array
from onnx_gpu.providers.cuda.values.views import elementwise, reshape


@operators.register("TfIdfVectorizer")
def tf_idf_vectorizer(x: Tensor, *, vectorizer: Vectorizer, builder: Builder) -> Tensor:
    vectorizer.check(x.rank)
    tables, factors = read_pool(vectorizer.pool_int64s, vectorizer)
    rows = reshape(x, (1, *x.shape)[-2:])
    counts = define((rows.shape[0], len(factors)), FLOAT32, lambda _: 0)
    for grams in tables:
        found = _by_column(_occurrences(rows, grams, vectorizer.max_skip_count, builder), grams, len(factors))
        counts = elementwise(Scalar.__add__, counts, found)
    if (mode := vectorizer.mode) != "TF":
        weigh = Scalar.__mul__ if mode == "TFIDF" else lambda count, factor: cast(count > 0, FLOAT32) * factor
        counts = elementwise(weigh, counts, from_array(factors))
    return reshape(counts, (*x.shape[:-1], len(factors)))


def _occurrences(rows: Tensor, grams: Grams, max_skip_count: int, builder: Builder) -> Tensor:
    """[rows, n-grams, 1, 1]"""
    (count, length), width, pool = grams.tokens.shape, rows.shape[1], from_array(grams.tokens)
    gaps = 1 if length == 1 else min(max_skip_count + 1, width)

    def is_match(index: Coordinates) -> Scalar:
        row, gram, skip, start = index
        places = [start + (skip + 1) * step for step in range(length)]
        same = [equal(cast(rows[row, place], INT64), pool[gram, step]) for step, place in enumerate(places)]
        return cast(choose(within(places[-1], width), all_of(same), False), FLOAT32)

    return reduce("add", define((rows.shape[0], count, gaps, width), FLOAT32, is_match), [2, 3], builder)


def _by_column(occurrences: Tensor, grams: Grams, column_count: int) -> Tensor:
    """Several n-grams may share a column. One that the pool repeats is counted for its first place."""
    members: list[list[int]] = [[] for _ in range(column_count)]
    for gram in np.unique(grams.tokens, axis=0, return_index=True)[1]:
        members[grams.columns[gram]].append(gram)
    most = max(map(len, members))
    table = from_array(np.array([each + [-1] * (most - len(each)) for each in members], np.int64))

    def count(index: Coordinates, member: Coordinates) -> Scalar:
        gram = table[index[1], member[0]]
        return select(gram >= 0, occurrences[index[0], as_index(maximum(gram, 0), len(grams.tokens)), 0, 0], 0)

    shape = (occurrences.shape[0], column_count)
    return define(shape, FLOAT32, lambda index: reduce_window([most], "add", lambda member: count(index, member)))
