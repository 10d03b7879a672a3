"""What can be proved about an index for every shape. A failed proof only costs a simplification."""

import math

from onnx_gpu.providers.cuda.sizes.polynomial import (
    Index,
    Monomial,
    Polynomial,
    coefficients_of,
    multiply_all,
    terms_of,
)


def lower_limit(index: Index) -> Index | None:
    """A size that the index is never below."""
    total: Index = 0
    for varying, coefficient in coefficients_of(index).items():
        if not varying:
            limit: Index | None = 1
        elif _size_is_nonnegative(coefficient):
            limit = _product_limit(varying, upper=False)
        else:
            limit = _product_limit(varying, upper=True) if _size_is_nonnegative(-coefficient) else None
        if limit is None:
            return None
        total = total + coefficient * limit
    return total


def upper_limit(index: Index) -> Index | None:
    limit = lower_limit(-index)
    return None if limit is None else -limit


def is_nonnegative(index: Index) -> bool:
    if isinstance(index, int):
        return index >= 0
    if all(factor > 0 for factor in index.terms.values()) and all(atom.least >= 0 for atom in index.atoms):
        return True
    limit = index if index.is_size else lower_limit(index)
    return limit is not None and _size_is_nonnegative(limit)


def is_below(index: Index, extent: Index) -> bool:
    """Whether 0 <= index < extent."""
    return is_nonnegative(index) and is_nonnegative(extent - 1 - index)


def least_value(size: Index) -> float:
    total: float = 0
    for monomial, factor in terms_of(size).items():
        if monomial and (factor < 0 or any(atom.least < 0 for atom in monomial)):
            return -math.inf
        total += factor * math.prod(atom.least for atom in monomial)
    return total


def _product_limit(atoms: Monomial, upper: bool) -> Index | None:
    limits = [limit for atom in atoms if (limit := atom.limits[upper]) is not None]
    if len(limits) < len(atoms) or (len(atoms) > 1 and any(atom.least < 0 for atom in atoms)):
        return None
    return multiply_all(limits)


def _size_is_nonnegative(size: Index) -> bool:
    if least_value(size) >= 0:
        return True
    if not isinstance(size, Polynomial) or size.example < 0 or any(atom.least < 0 for atom in size.atoms):
        return False
    # With each atom counted from its least value, `a * b - b` becomes `a * b + a`.
    shifted = size.replace_atoms(lambda atom: atom.as_index() + int(atom.least))
    return all(factor > 0 for factor in terms_of(shifted).values())
