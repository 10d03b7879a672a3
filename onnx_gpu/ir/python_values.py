"""Makes an array of Python's numbers or strings, alone or in nested lists. A float may round; nothing else changes.

numpy by itself would take `[2**63 + 1, 1]` through float64, make "None" of None, and make infinity of 1e39.
"""

import math
import reprlib
from decimal import Decimal
from numbers import Complex, Real
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from onnx_gpu.ir.types import STRING

_FLOAT64_DIGITS = 53
_LONGEST_SHOWN = 40


class Unrepresentable(ValueError):
    """The element type cannot hold a number, which the message spells."""

    def __init__(self, number: object) -> None:
        spelt = str(Decimal(number) if isinstance(number, int) else number)  # `str` refuses a very long int
        super().__init__(spelt if len(spelt) <= _LONGEST_SHOWN else f"{spelt[:_LONGEST_SHOWN]}...")


def to_array(values: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Raises `Unrepresentable`, or another ValueError for values of the wrong kind or in uneven lists."""
    if dtype == STRING:
        objects = np.array(values, object)
        texts = [item if type(item) is str else _to_text(item) for item in objects.reshape(-1)]
        return np.array(texts, STRING).reshape(objects.shape)
    guess = np.array(values)
    if dtype.kind == "b" or "int" in dtype.name:  # by name, since numpy gives int4 no integer kind
        return _to_integers(values, guess, dtype)
    return _to_floats(values, guess, dtype)


def to_inferred_array(values: Any) -> NDArray[Any]:
    """Where no type is declared: numpy's choice, except that integers stay integers, and no number becomes a string."""
    guess = np.asarray(values)
    if guess.dtype.kind in "SUT":
        return to_array(values, STRING)
    if isinstance(values, list | tuple | int) and guess.size and guess.dtype in (np.float64, object):
        items = _items(values)
        if all(isinstance(item, int) for item in items):
            return to_array(values, np.dtype(np.uint64 if max(items) >= 2**63 else np.int64))
    return guess


def _to_text(item: Any) -> str:
    item = _plain(item)
    if isinstance(item, bytes):
        return item.decode(errors="surrogateescape")
    if not isinstance(item, str):
        raise ValueError(f"{item if isinstance(item, Decimal) else reprlib.repr(item)} is no string")
    return str(item)


def _to_integers(values: Any, guess: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    low, high = _integer_range(dtype)
    is_exact = guess.dtype.kind in "biu" and guess.size > 0
    numbers = [int(guess.min()), int(guess.max())] if is_exact else _numbers(values, Real)
    for number in numbers:
        if not (number == number and low <= number <= high and number == int(number)):
            raise Unrepresentable(number)
    exact = guess if is_exact else np.array(list(map(int, numbers)), np.int64 if low else np.uint64)
    return exact.astype(dtype, copy=False).reshape(guess.shape)


def _integer_range(dtype: np.dtype[Any]) -> tuple[int, int]:
    if dtype.kind == "b":
        return 0, 1
    limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    return int(limits.min), int(limits.max)


def _to_floats(values: Any, guess: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    kind, wide_type = (Complex, np.dtype(np.complex128)) if dtype.kind == "c" else (Real, np.dtype(np.float64))
    is_narrow = dtype != wide_type
    if np.can_cast(guess.dtype, wide_type):
        wide = guess.astype(wide_type, copy=False).reshape(-1)
        may_be_rounded = np.isfinite(wide) & (np.abs(wide) >= 2**_FLOAT64_DIGITS)
        if is_narrow and may_be_rounded.any():
            items = _items(np.array(values, object).reshape(-1)[may_be_rounded])
            wide[may_be_rounded] = [_widen(item, is_narrow) for item in items]
    else:
        wide = np.array([_widen(number, is_narrow) for number in _numbers(values, kind)], wide_type)
    return _narrow(wide, dtype).reshape(guess.shape)


def _narrow(wide: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Some types have no infinity, and give NaN or their largest value in its place."""
    limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    with np.errstate(all="ignore"):
        narrow = wide.astype(dtype)
        given, kept = wide.view(np.float64), narrow.astype(wide.dtype).view(np.float64)
        is_held = np.isfinite(kept) & (np.abs(given) <= float(limits.max) * (1 + float(limits.eps) / 2))
    is_held |= (given == kept) | (np.isnan(given) & np.isnan(kept))
    if not is_held.all():
        raise Unrepresentable(given[is_held.argmin()].item())
    return narrow


def _widen(number: Any, is_rounded_again: bool) -> float | complex:
    exact = number
    if isinstance(number, int) and is_rounded_again and (spare := number.bit_length() - _FLOAT64_DIGITS) > 0:
        # Rounding to odd leaves the second rounding with the result that a single one would have.
        kept, dropped = divmod(number, 1 << spare)
        number = (kept | bool(dropped)) << spare
    try:
        wide = number if isinstance(number, complex) else float(number)
    except OverflowError:
        raise Unrepresentable(exact) from None
    if wide in (math.inf, -math.inf) and wide != number:
        raise Unrepresentable(exact)
    return wide


def _numbers(values: Any, kind: type) -> list[Any]:
    items, kinds = _items(values), (int, float, Decimal, kind)
    for item in items:
        if not isinstance(item, kinds):
            raise ValueError(f"{reprlib.repr(item)} is no {'real ' if isinstance(item, complex) else ''}number")
    return items


def _items(values: Any) -> list[Any]:
    return list(map(_plain, np.array(values, object).reshape(-1)))


def _plain(item: Any) -> Any:
    """Python's own scalar for that of an array library."""
    return item.item() if getattr(item, "ndim", None) == 0 else item
