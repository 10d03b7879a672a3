"""Looks through formulas without storing anything, for patterns that must know how an element comes about."""

from collections.abc import Collection, Mapping
from typing import Any

from onnx_gpu._util import reachable
from onnx_gpu.providers.cuda.sizes.polynomial import Index, Variable, example_of
from onnx_gpu.providers.cuda.values.rewrite import Rewriter
from onnx_gpu.providers.cuda.values.scalars import TRUE, Constant, Read, Scalar, load, walk
from onnx_gpu.providers.cuda.values.tensor import Tensor, coordinates, element_count, lazy_ancestry, new_variables


def expanded(value: Scalar, through: Collection[Tensor]) -> Scalar:
    """`value`, with each read of a lazy tensor among `through` replaced by that tensor's formula."""
    return _Expansion({}, through, {}).scalar(value)


def fully_expanded(value: Scalar) -> Scalar:
    read = (node.tensor for node in walk([value]) if isinstance(node, Read))
    return expanded(value, {each for tensor in read for each in lazy_ancestry(tensor)})


def known_value(value: Scalar) -> Any:
    """The number that `value` always is, or None."""
    value = _Loads({}).scalar(fully_expanded(value))
    return value.value if isinstance(value, Constant) else None


def known_element(tensor: Tensor) -> Any:
    """The same for a tensor, if it has one element at every shape."""
    return known_value(tensor[[0] * tensor.rank]) if element_count(tensor) == 1 else None


def replaced(value: Scalar, old: Scalar, new: Scalar, substitutions: Mapping[Variable, Index]) -> Scalar:
    return Replacement(substitutions, old, new).scalar(value)


def tensors_between(source: Tensor, result: Tensor) -> list[Tensor]:
    """The lazy tensors through which `result` depends on `source`: with the former, and without the latter."""
    readers: dict[Tensor, list[Tensor]] = {}
    for tensor in lazy_ancestry(result):
        assert tensor.formula is not None
        for read in tensor.formula.sources:
            readers.setdefault(read, []).append(tensor)
    return reachable([source], lambda tensor: readers.get(tensor, ()))[1:]


def is_pointwise_in(result: Tensor, source: Tensor) -> bool:
    """Whether each element of `result` reads no element of `source` but the one at its own index."""
    if list(map(example_of, result.shape)) != list(map(example_of, source.shape)):
        return False
    index = coordinates(new_variables(result.shape))
    element = expanded(result[index], tensors_between(source, result))
    return all(node is source[index] for node in walk([element]) if isinstance(node, Read) and node.tensor is source)


class _Expansion(Rewriter):
    def __init__(
        self, substitutions: Mapping[Variable, Index], through: Collection[Tensor], done: dict[Scalar, Scalar]
    ) -> None:
        super().__init__(substitutions)
        self._through, self._done = through, done

    def visit(self, node: Scalar) -> Scalar:
        read = super().visit(node)
        if not isinstance(node, Read) or not isinstance(read, Read) or read.tensor not in self._through:
            return read
        if read not in self._done:
            formula = read.tensor.formula
            assert formula is not None
            inner = _Expansion(formula.substitutions(read.indices), self._through, self._done)
            self._done[read] = inner.scalar(formula.body)
        return self._done[read]


class _Loads(Rewriter):
    """Turns reads into loads, which give the value of a constant at a fixed position."""

    def visit(self, node: Scalar) -> Scalar:
        node = super().visit(node)
        if isinstance(node, Read) and (view := node.tensor.view):
            return load(view.buffer, view.position(node.indices), TRUE)
        return node


class Replacement(Rewriter):
    def __init__(self, substitutions: Mapping[Variable, Index], old: Scalar, new: Scalar) -> None:
        super().__init__(substitutions)
        self._old, self._new = old, new

    def visit(self, node: Scalar) -> Scalar:
        return self._new if node is self._old else super().visit(node)
