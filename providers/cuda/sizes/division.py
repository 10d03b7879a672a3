"""Floor division and remainder by a positive size, simplified so that a reshape of contiguous data costs nothing."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Sequence

from onnx_gpu.providers.cuda.sizes.bounds import is_below, is_nonnegative, least_value, upper_limit
from onnx_gpu.providers.cuda.sizes.interning import interned
from onnx_gpu.providers.cuda.sizes.polynomial import (
    Atom,
    Index,
    Operand,
    Polynomial,
    add_all,
    coefficients_of,
    exact_quotient,
    example_of,
    from_terms,
    is_size,
    plain,
    terms_of,
    value_at,
    variables_of,
)


class Division(Atom):
    def __init__(self, dividend: Index, divisor: Index) -> None:
        super().__init__()
        self.dividend, self.divisor = dividend, divisor
        self.is_size = is_size(dividend)
        self.variables = variables_of(dividend)
        self.is_unsigned = is_nonnegative(dividend)


class Quotient(Division):
    def __init__(self, dividend: Index, divisor: Index) -> None:
        super().__init__(dividend, divisor)
        if self.is_unsigned:
            self.least = max(least_value(dividend), 0) // divisor if self.is_size and isinstance(divisor, int) else 0
        if not self.is_size:
            greatest = upper_limit(dividend)
            self.limits = 0 if self.is_unsigned else None, None if greatest is None else floor_divide(greatest, divisor)

    def evaluate(self, symbols: Sequence[int] | None) -> int:
        return value_at(self.dividend, symbols) // value_at(self.divisor, symbols)

    def __repr__(self) -> str:
        return f"(({self.dividend}) // ({self.divisor}))"


class Remainder(Division):
    least = 0

    def __init__(self, dividend: Index, divisor: Index) -> None:
        super().__init__(dividend, divisor)
        self.limits = 0, divisor - 1

    def evaluate(self, symbols: Sequence[int] | None) -> int:
        return value_at(self.dividend, symbols) % value_at(self.divisor, symbols)

    def __repr__(self) -> str:
        return f"(({self.dividend}) % ({self.divisor}))"


def floor_divide(dividend: Operand, divisor: Operand) -> Index:
    return divide(dividend, divisor)[0]


def remainder(dividend: Operand, divisor: Operand) -> Index:
    return divide(dividend, divisor)[1]


def divide(dividend: Operand, divisor: Operand) -> tuple[Index, Index]:
    dividend, divisor = plain(dividend), plain(divisor)
    if isinstance(dividend, int) and isinstance(divisor, int):
        return divmod(dividend, divisor)
    return (dividend, 0) if divisor == 1 else _divide(dividend, divisor)


@functools.lru_cache(maxsize=4096)  # every layer of a model repeats the same few
def _divide(dividend: Index, divisor: Index) -> tuple[Index, Index]:
    whole, rest = _split(recombine(dividend), divisor)
    if rest == 0 or is_below(rest, divisor):
        return whole, rest
    if is_below(rest + divisor, divisor):
        return whole - 1, rest + divisor
    for factor in _common_factors(rest, divisor):
        # (4 * i + 3) // 8 is i // 2, since the 3 never carries.
        multiple, small = _split(rest, factor)
        smaller_divisor = exact_quotient(divisor, factor)
        if smaller_divisor is not None and is_below(small, factor):
            quotient, left = divide(multiple, smaller_divisor)
            return whole + quotient, left * factor + small
    return whole + _quotient_atom(rest, divisor), _remainder_atom(rest, divisor)


def forget_divisions() -> None:
    """A cached index can refer to the weights that it reads, and the next lowering has other variables anyway."""
    _divide.cache_clear()


def _split(dividend: Index, divisor: Index) -> tuple[Index, Index]:
    """`whole` and `rest` with `dividend == whole * divisor + rest`, and in `whole` all that plainly can be."""
    multiples: list[Index] = []
    if len(terms_of(divisor)) == 1:
        pieces = [from_terms({monomial: factor}) for monomial, factor in terms_of(dividend).items()]
    else:
        pieces = [from_terms({varying: 1}) * size for varying, size in coefficients_of(dividend).items()]
    for piece in pieces:
        if isinstance(piece, int) and isinstance(divisor, int):
            multiples.append(piece // divisor)
        elif (multiple := exact_quotient(piece, divisor)) is not None:
            multiples.append(multiple)
    whole = add_all(multiples)
    return whole, dividend - whole * divisor


def _common_factors(dividend: Index, divisor: Index) -> list[Index]:
    """What the divisor shares with each term, largest first."""
    divisor_terms = terms_of(divisor)
    content = math.gcd(*divisor_terms.values())
    shared_atoms = functools.reduce(Counter.__and__, map(Counter, divisor_terms))
    factors = [
        from_terms({tuple((Counter(monomial) & shared_atoms).elements()): math.gcd(factor, content)})
        for monomial, factor in terms_of(dividend).items()
        if monomial
    ]
    usable = [factor for factor in dict.fromkeys(factors) if factor not in (1, divisor) and least_value(factor) >= 1]
    return sorted(usable, key=example_of, reverse=True)


def _quotient_atom(dividend: Index, divisor: Index) -> Index:
    inner, addend = _atom_plus_constant(dividend)
    if isinstance(inner, Quotient):
        return floor_divide(inner.dividend + addend * inner.divisor, inner.divisor * divisor)
    if isinstance(inner, Remainder) and addend == 0 and (count := exact_quotient(inner.divisor, divisor)) is not None:
        return remainder(floor_divide(inner.dividend, divisor), count)
    return interned(Quotient, dividend, divisor).as_index()


def _remainder_atom(dividend: Index, divisor: Index) -> Index:
    inner, addend = _atom_plus_constant(dividend)
    if isinstance(inner, Remainder) and exact_quotient(inner.divisor, divisor) is not None:
        return remainder(inner.dividend + addend, divisor)
    return interned(Remainder, dividend, divisor).as_index()


def _atom_plus_constant(index: Index) -> tuple[Atom | None, int]:
    terms = dict(terms_of(index))
    addend = terms.pop((), 0)
    match list(terms.items()):
        case [((atom,), 1)]:
            return atom, addend
    return None, addend


def recombine(index: Index) -> Index:
    """Put `(i // n) * n + i % n` together again."""
    while isinstance(index, Polynomial) and (count := _division_count(index)) > 1:
        candidates = (_without(index, atom) for atom in index.atoms if isinstance(atom, Remainder))
        simpler = next((candidate for candidate in candidates if _division_count(candidate) < count), None)
        if simpler is None:
            break
        index = simpler
    return index


def _without(index: Polynomial, atom: Remainder) -> Index:
    spelt_out = atom.dividend - atom.divisor * floor_divide(atom.dividend, atom.divisor)
    return index.replace_atoms(lambda each: spelt_out if each is atom else None)


def _division_count(index: Index) -> int:
    return 0 if isinstance(index, int) else sum(isinstance(a, Division) and not a.is_size for a in index.atoms)


def ravel(index: Sequence[Operand], extents: Sequence[Operand]) -> Index:
    """The position of an element in row-major order."""
    position: Index = 0
    for coordinate, extent in zip(index, extents, strict=True):
        position = position * plain(extent) + plain(coordinate)
    return recombine(position)


def unravel(position: Operand, extents: Sequence[Operand]) -> tuple[Index, ...]:
    """The inverse of `ravel`, for a position that is in range."""
    coordinates: list[Index] = [0] * len(extents)
    axes = [axis for axis, extent in enumerate(extents) if plain(extent) != 1]
    rest = plain(position)
    for axis in reversed(axes[1:]):
        rest, coordinates[axis] = divide(rest, extents[axis])
    if axes:
        coordinates[axes[0]] = rest
    return tuple(coordinates)
