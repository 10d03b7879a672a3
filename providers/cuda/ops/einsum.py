"""Einsum, as a chain of products of two operands. Each is a matrix product if it sums over anything."""

import itertools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_gpu.operators.einsum import parse_einsum
from onnx_gpu.operators.sizes import Shape
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.ops.matrices import matmul
from onnx_gpu.providers.cuda.ops.reductions import sum_over, without_axes
from onnx_gpu.providers.cuda.registry import operators
from onnx_gpu.providers.cuda.sizes.polynomial import example_of
from onnx_gpu.providers.cuda.values.scalars import Scalar
from onnx_gpu.providers.cuda.values.tensor import Coordinates, Tensor, define
from onnx_gpu.providers.cuda.values.views import convert, reshape, transpose, widened


class _Term(NamedTuple):
    """A tensor with a different label on each axis."""

    tensor: Tensor
    labels: Sequence[int]

    def at(self, labels: Sequence[int], index: Coordinates) -> Scalar:
        return self.tensor[[index[labels.index(label)] for label in self.labels]]

    def ordered(self, labels: Sequence[int]) -> Tensor:
        return transpose(self.tensor, [self.labels.index(label) for label in labels])


@operators.register("Einsum")
def einsum(*inputs: Tensor, equation: str, builder: Builder, node: ir.Node) -> Tensor:
    labels, output, sizes = parse_einsum(equation, [each.shape for each in inputs])
    operands = inputs if len(inputs) <= 2 else map(widened, inputs)  # so that partial products are not rounded
    terms = [_as_term(*pair, sizes) for pair in zip(operands, labels, strict=True)]
    while len(terms) > 1:
        first, second, needed = _cheapest_pair(terms, output, sizes)
        others = [term for position, term in enumerate(terms) if position not in (first, second)]
        terms = [_product(terms[first], terms[second], needed, sizes, builder, node), *others]
    return convert(_summed_to(terms[0], output).ordered(output), inputs[0].dtype)


def _as_term(x: Tensor, labels: Sequence[int], sizes: Shape) -> _Term:
    """Takes the diagonal of axes that share a label, and drops those that broadcast."""
    # The parser has guarded how the sizes compare.
    kept = {
        label: size for label, size in zip(labels, x.shape, strict=True) if example_of(size) == example_of(sizes[label])
    }
    if tuple(kept) == tuple(labels):
        return _Term(x, labels)

    def element(index: Coordinates) -> Scalar:
        positions = dict(zip(kept, index, strict=True))
        return x[[positions.get(label, 0) for label in labels]]

    return _Term(define(list(kept.values()), x.dtype, element), list(kept))


def _cheapest_pair(terms: Sequence[_Term], output: Sequence[int], sizes: Shape) -> tuple[int, int, set[int]]:
    """The two terms whose product is smallest, and the labels that it must keep."""

    def with_needed_labels(pair: tuple[int, int]) -> tuple[int, int, set[int]]:
        elsewhere = set(output).union(*(term.labels for position, term in enumerate(terms) if position not in pair))
        return *pair, elsewhere & {*terms[pair[0]].labels, *terms[pair[1]].labels}

    candidates = map(with_needed_labels, itertools.combinations(range(len(terms)), 2))
    return min(candidates, key=lambda candidate: math.prod(example_of(sizes[label]) for label in candidate[2]))


def _summed_to(term: _Term, needed: Collection[int]) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    if not axes:
        return term
    return _Term(without_axes(sum_over(term.tensor, axes), axes), [label for label in term.labels if label in needed])


def _product(a: _Term, b: _Term, needed: set[int], sizes: Shape, builder: Builder, node: ir.Node) -> _Term:
    a, b = _summed_to(a, needed.union(b.labels)), _summed_to(b, needed.union(a.labels))
    if a.tensor.dtype != b.tensor.dtype:  # a sum is wider than its terms
        a, b = _Term(widened(a.tensor), a.labels), _Term(widened(b.tensor), b.labels)
    batch = [label for label in a.labels if label in b.labels and label in needed]
    summed = [label for label in a.labels if label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]

    def shape_of(*groups: Sequence[int]) -> Shape:
        return tuple(sizes[label] for group in groups for label in group)

    if not summed or not (rows or columns):  # a matrix product would be one of single numbers, or give single numbers
        labels = batch + rows + columns + summed
        terms = define(shape_of(labels), widened(a.tensor).dtype, lambda at: a.at(labels, at) * b.at(labels, at))
        return _summed_to(_Term(terms, labels), needed)
    m, k, n = (math.prod(shape_of(group)) for group in (rows, summed, columns))
    left = reshape(a.ordered(batch + rows + summed), (*shape_of(batch), m, k))
    right = reshape(b.ordered(batch + summed + columns), (*shape_of(batch), k, n))
    product = matmul(left, right, builder=builder, node=node)
    return _Term(reshape(product, shape_of(batch, rows, columns)), batch + rows + columns)
