"""Integer polynomials over atoms. Sizes are polynomials over the input sizes; indices also have loop variables.

A constant is always a plain `int`, and `==` compares structure.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

_serials = itertools.count()
_by_serial = operator.attrgetter("serial")
_is_size = operator.attrgetter("is_size")


class Atom:
    """A factor that arithmetic does not look into."""

    is_size = False  # whether the host knows it before the kernel runs
    variables: frozenset[Variable] = frozenset()
    least: float = -math.inf  # for every shape
    # For an atom that is no size: its least and greatest values as sizes, where they are known.
    limits: tuple[Index | None, Index | None] = (None, None)

    def __init__(self) -> None:
        self.serial = next(_serials)

    @property
    def arguments(self) -> tuple[Index, ...]:
        """Of a size that only the host can compute."""
        return ()

    def evaluate(self, symbols: Sequence[int] | None) -> int:
        """A size's value for the given input sizes, or with None, for those that it was lowered with."""
        raise TypeError(f"{self!r} is no size")

    def as_index(self) -> Polynomial:
        return Polynomial({(self,): 1})


class Symbol(Atom):
    """The input size at `position` in a run's list of them. It is at least 1, since a size of 0 is always a literal."""

    is_size = True
    least = 1

    def __init__(self, position: int, example: int) -> None:
        super().__init__()
        self.position = position
        self.example = example

    def evaluate(self, symbols: Sequence[int] | None) -> int:
        return self.example if symbols is None else symbols[self.position]

    def __repr__(self) -> str:
        return f"s{self.position}"


class Variable(Atom):
    """A loop variable, from 0 up to `extent`."""

    least = 0

    def __init__(self, extent: Index) -> None:
        super().__init__()
        self.extent = extent
        self.limits = 0, extent - 1
        self.variables = frozenset([self])

    def __repr__(self) -> str:
        return f"i{self.serial}"


class Wrapper:
    """Something that arithmetic may take for the polynomial in it."""

    __slots__ = ()
    polynomial: Polynomial


class Polynomial:
    """Lowering makes hundreds of thousands, so what is derived from the terms is worked out on demand, and kept."""

    __slots__ = ("_coefficients", "_example", "_hash", "_variables", "atoms", "is_size", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self.atoms = tuple({atom: None for monomial in terms for atom in monomial})
        self.is_size = all(map(_is_size, self.atoms))
        self._variables: frozenset[Variable] | None = None
        self._example: int | None = None
        self._coefficients: dict[Monomial, Index] | None = None
        self._hash: int | None = None

    @property
    def variables(self) -> frozenset[Variable]:
        if self._variables is None:
            self._variables = frozenset().union(*[atom.variables for atom in self.atoms])
        return self._variables

    @property
    def example(self) -> int:
        if self._example is None:
            self._example = self.evaluate(None)
        return self._example

    @property
    def coefficients(self) -> dict[Monomial, Index]:
        """The polynomial as a sum of size times product of other atoms. The key `()` has the part that is all size."""
        if self.is_size:
            return {(): self}
        if self._coefficients is None:
            grouped: dict[Monomial, dict[Monomial, int]] = {}
            for monomial, factor in self.terms.items():
                varying = tuple(itertools.filterfalse(_is_size, monomial))
                grouped.setdefault(varying, {})[tuple(filter(_is_size, monomial))] = factor
            self._coefficients = {varying: from_terms(terms) for varying, terms in grouped.items()}
        return self._coefficients

    def evaluate(self, symbols: Sequence[int] | None) -> int:
        total = 0
        for monomial, term in self.terms.items():
            for atom in monomial:
                term *= atom.evaluate(symbols)
            total += term
        return total

    def replace_atoms(self, replacement: Callable[[Atom], Index | None]) -> Index:
        """`replacement` gives None for an atom that stays."""
        changed = {atom: new for atom in self.atoms if (new := replacement(atom)) is not None}
        if not changed:
            return self
        if len(self.terms) == 1 and self.terms.get(self.atoms) == 1 and len(self.atoms) == 1:
            return changed[self.atoms[0]]
        products = []
        for monomial, factor in self.terms.items():
            product = from_terms({tuple(atom for atom in monomial if atom not in changed): factor})
            for atom in monomial:
                if atom in changed:
                    product = product * changed[atom]
            products.append(product)
        return add_all(products)

    def __add__(self, other: Operand) -> Index:
        other = plain(other)
        return self if type(other) is int and not other else add_all((self, other))

    def __mul__(self, other: Operand) -> Index:
        other = plain(other)
        if isinstance(other, int):
            return self if other == 1 else from_terms({key: factor * other for key, factor in self.terms.items()})
        terms: dict[Monomial, int] = {}
        for (left, left_factor), (right, right_factor) in itertools.product(self.terms.items(), other.terms.items()):
            monomial = tuple(sorted(left + right, key=_by_serial))
            terms[monomial] = terms.get(monomial, 0) + left_factor * right_factor
        return from_terms(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Operand) -> Index:
        return self + -plain(other)

    def __rsub__(self, other: Operand) -> Index:
        return -self + plain(other)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Polynomial) and self.terms == other.terms)

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self.terms.items()))
        return self._hash

    def __repr__(self) -> str:
        return " + ".join("*".join(map(repr, (factor, *monomial))) for monomial, factor in self.terms.items())


Monomial: TypeAlias = tuple[Atom, ...]  # sorted by serial number; a power repeats its atom
Index: TypeAlias = int | Polynomial
Operand: TypeAlias = int | Polynomial | Wrapper


def plain(value: Operand) -> Index:
    """A value without its wrapper, so that comparing it records no guard."""
    if type(value) is int or isinstance(value, Polynomial):
        return value
    return value.polynomial if isinstance(value, Wrapper) else operator.index(value)


def terms_of(value: Index) -> Mapping[Monomial, int]:
    return value.terms if isinstance(value, Polynomial) else {(): value} if value else {}


def coefficients_of(value: Index) -> Mapping[Monomial, Index]:
    return value.coefficients if isinstance(value, Polynomial) else {(): value} if value else {}


def from_terms(terms: Mapping[Monomial, int]) -> Index:
    kept = {monomial: factor for monomial, factor in terms.items() if factor}
    return Polynomial(kept) if len(kept) > (() in kept) else kept.get((), 0)


def add_all(values: Iterable[Index]) -> Index:
    terms: dict[Monomial, int] = {}
    for value in values:
        for monomial, factor in terms_of(value).items():
            terms[monomial] = terms.get(monomial, 0) + factor
    return from_terms(terms)


def multiply_all(values: Iterable[Operand]) -> Index:
    product: Index = 1
    for value in values:
        product = product * plain(value)
    return product


def is_size(value: Index) -> bool:
    return isinstance(value, int) or value.is_size


def variables_of(value: Index) -> frozenset[Variable]:
    return frozenset() if isinstance(value, int) else value.variables


def value_at(size: Index, symbols: Sequence[int] | None) -> int:
    return size if isinstance(size, int) else size.evaluate(symbols)


def example_of(size: Operand) -> int:
    """The size in the run being lowered. It records no guard, so it may steer only what is right either way."""
    size = plain(size)
    return size if isinstance(size, int) else size.example


def exact_quotient(dividend: Index, divisor: Index) -> Index | None:
    """The polynomial that gives `dividend` when multiplied by `divisor`, if there is one."""
    if isinstance(divisor, int):
        terms = terms_of(dividend)
        if any(factor % divisor for factor in terms.values()):
            return None
        return from_terms({monomial: factor // divisor for monomial, factor in terms.items()})
    leading = max(divisor.terms, key=_graded_order)
    quotient: Index = 0
    while terms := terms_of(dividend):
        top = max(terms, key=_graded_order)
        if terms[top] % divisor.terms[leading] or Counter(leading) - Counter(top):
            return None
        rest = tuple((Counter(top) - Counter(leading)).elements())
        step = from_terms({rest: terms[top] // divisor.terms[leading]})
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient


def _graded_order(monomial: Monomial) -> tuple[int, list[int]]:
    return len(monomial), [atom.serial for atom in reversed(monomial)]
