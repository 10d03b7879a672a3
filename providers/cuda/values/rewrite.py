"""Rebuilds scalar expressions with indices in place of their variables, simplifying on the way."""

from collections.abc import Mapping

from onnx_gpu.providers.cuda.sizes.division import Division, Quotient, divide, recombine
from onnx_gpu.providers.cuda.sizes.polynomial import Atom, Index, Variable
from onnx_gpu.providers.cuda.values.scalars import Indirect, Scalar, as_index


class Rewriter:
    """A subclass overrides `visit` to treat some kinds of node in its own way."""

    def __init__(self, substitutions: Mapping[Variable, Index]) -> None:
        self.substitutions = substitutions
        self._scalars: dict[Scalar, Scalar] = {}
        self._atoms: dict[Atom, Index | None] = {}

    def scalar(self, node: Scalar) -> Scalar:
        if node not in self._scalars:
            self._scalars[node] = self.visit(node)
        return self._scalars[node]

    def visit(self, node: Scalar) -> Scalar:
        return node.rebuild(list(map(self.scalar, node.operands)), list(map(self.index, node.indices)))

    def index(self, index: Index) -> Index:
        if isinstance(index, int) or index.is_size:
            return index
        return recombine(index.replace_atoms(self._atom))

    def _atom(self, atom: Atom) -> Index | None:
        if isinstance(atom, Variable):
            return self.substitutions.get(atom)
        if atom.is_size:
            return None
        if atom not in self._atoms:
            if isinstance(atom, Division):
                quotient, rest = divide(self.index(atom.dividend), atom.divisor)
                self._atoms[atom] = quotient if isinstance(atom, Quotient) else rest
            else:
                assert isinstance(atom, Indirect)
                self._atoms[atom] = as_index(self.scalar(atom.value), atom.extent)
        return self._atoms[atom]
