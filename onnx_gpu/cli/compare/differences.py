"""Whether two runtimes' results agree, and by how much they do not."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_gpu.cli.output_files import to_plain

# Relative and absolute. They leave room for a deep model's rounding, which differs with the order of each sum.
_BY_TYPE = {
    "float64": (1e-7, 1e-9),
    "complex128": (1e-7, 1e-9),
    "float32": (1e-3, 1e-4),
    "complex64": (1e-3, 1e-4),
    "float16": (1e-2, 1e-2),
    "bfloat16": (5e-2, 5e-2),
}
_NARROWER_FLOATS = 0.125, 1e-2
HALF_TYPES = frozenset({"float16", "bfloat16"})


@dataclass(frozen=True)
class Tolerances:
    """`computed_in` names float types of the work behind a value, whose rounding it inherits."""

    rtol: float | None = None
    atol: float | None = None
    computed_in: frozenset[str] = frozenset()

    def of(self, expected: NDArray[Any]) -> tuple[float, float]:
        """For a tensor of which these values were not met exactly. Only floats have any."""
        if not _is_float(expected.dtype):
            return 0, 0
        types = {expected.dtype.name, *self.computed_in}
        rtol, atol = max(_BY_TYPE.get(name, _NARROWER_FLOATS) for name in types)
        if types & HALF_TYPES:
            # A sum that comes out near 0 has the rounding of its terms, which are about as large as its neighbours.
            sizes = np.abs(_widened(expected))
            sizes = sizes[np.isfinite(sizes)]
            atol *= max(1, float(np.hypot.reduce(sizes / np.sqrt(max(sizes.size, 1)))))  # their root mean square
        return rtol if self.rtol is None else self.rtol, atol if self.atol is None else self.atol


@dataclass
class Difference:
    name: str
    agrees: bool = True
    mismatch: str | None = None  # of kind, type or shape, which leaves no elements to compare
    elements: int = 0
    wrong_elements: int = 0
    not_finite: int = 0
    not_finite_in_reference: int = 0
    max_error: float | None = None  # infinite where only one side is NaN
    rtol: float | None = None
    atol: float | None = None
    worst: dict[str, Any] | None = None  # `index`, `got` and `expected` of the wrong element that is furthest out


def difference(name: str, got: Any, expected: Any, tolerances: Tolerances) -> Difference:
    found = _of_values(name, got, expected, tolerances)
    found.not_finite, found.not_finite_in_reference = count_not_finite(got), count_not_finite(expected)
    return found


def count_not_finite(value: Any) -> int:
    if isinstance(value, list | Mapping):
        return sum(map(count_not_finite, value.values() if isinstance(value, Mapping) else value))
    array = np.asarray(value)
    return int(array.size - np.count_nonzero(np.isfinite(array))) if _is_float(array.dtype) else 0


def _of_values(name: str, got: Any, expected: Any, tolerances: Tolerances) -> Difference:
    if isinstance(got, np.ndarray) and isinstance(expected, np.ndarray):
        return _of_tensors(name, got, expected, tolerances)
    if isinstance(got, Mapping) and isinstance(expected, Mapping):
        if got.keys() != expected.keys():
            return Difference(name, False, "the maps have other keys")
        mine, theirs = (np.array([each[key] for key in got]) for each in (got, expected))
        if mine.dtype.kind == theirs.dtype.kind == "f":  # a map holds Python's floats, whatever the model's type
            mine, theirs = mine.astype(np.float32), theirs.astype(np.float32)
        return _of_tensors(name, mine, theirs, tolerances)
    if isinstance(got, list) and isinstance(expected, list) and len(got) == len(expected):
        return _merged(name, [_of_values(name, *pair, tolerances) for pair in zip(got, expected, strict=True)])
    if got is None and expected is None:
        return Difference(name)
    return Difference(name, False, f"{_kind_of(got)}, where {_kind_of(expected)} was expected")


def _of_tensors(name: str, got: NDArray[Any], expected: NDArray[Any], tolerances: Tolerances) -> Difference:
    got, expected = (each.astype(object) if each.dtype.kind == "U" else each for each in (got, expected))
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return Difference(name, False, f"{_kind_of(got)}, where {_kind_of(expected)} was expected")
    is_same = np.asarray(got == expected).reshape(-1)
    rtol, atol = tolerances.of(expected.reshape(-1)[~is_same])
    found = Difference(name, elements=got.size, rtol=rtol, atol=atol)
    if got.dtype == object:
        is_wrong = excess = ~is_same
    elif not _is_float(got.dtype):
        # Large integers that differ may be one float64. Their distance always fits uint64.
        larger, smaller = (each(got, expected).astype(np.uint64).reshape(-1) for each in (np.maximum, np.minimum))
        is_wrong, excess = ~is_same, larger - smaller
        found.max_error = float(excess.max(initial=0))
    else:
        mine, theirs = _widened(got), _widened(expected)
        with np.errstate(all="ignore"):
            is_same |= np.isnan(mine) & np.isnan(theirs)
            errors = np.where(is_same, 0, np.nan_to_num(np.abs(mine - theirs), nan=np.inf, posinf=np.inf))
            excess = errors - (atol + rtol * np.where(np.isfinite(theirs), np.abs(theirs), 0))
        is_wrong = excess > 0
        found.max_error = float(errors.max(initial=0))
    found.wrong_elements = int(is_wrong.sum())
    if found.wrong_elements:
        at = int(np.where(is_wrong, excess, -np.inf).argmax())
        index = [int(each) for each in np.unravel_index(at, got.shape)]
        found.agrees = False
        found.worst = {"index": index, "got": to_plain(got.flat[at]), "expected": to_plain(expected.flat[at])}
    return found


def _is_float(dtype: np.dtype[Any]) -> bool:
    return "float" in dtype.name or dtype.kind == "c"


def _widened(floats: NDArray[Any]) -> NDArray[Any]:
    return floats.astype(np.complex128 if floats.dtype.kind == "c" else np.float64).reshape(-1)


def _merged(name: str, items: list[Difference]) -> Difference:
    merged = max(items, key=lambda each: (not each.agrees, each.max_error or 0), default=Difference(name))
    merged.elements, merged.wrong_elements = (
        sum(each.elements for each in items),
        sum(each.wrong_elements for each in items),
    )
    return merged


def _kind_of(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype.name} {list(value.shape)}"
    if isinstance(value, list):
        return f"a sequence of {len(value)}"
    return "nothing" if value is None else "a map"
