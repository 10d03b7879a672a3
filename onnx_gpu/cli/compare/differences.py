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


@dataclass(frozen=True)
class Tolerances:
    """`computed_in` names float types of the work behind a value, whose rounding it inherits."""

    rtol: float | None = None
    atol: float | None = None
    computed_in: frozenset[str] = frozenset()

    def of(self, dtype: np.dtype[Any]) -> tuple[float, float]:
        """Only floats have any."""
        if "float" not in dtype.name and dtype.kind != "c":
            return 0, 0
        rtol, atol = max(_BY_TYPE.get(name, _NARROWER_FLOATS) for name in (dtype.name, *self.computed_in))
        return rtol if self.rtol is None else self.rtol, atol if self.atol is None else self.atol


@dataclass
class Difference:
    name: str
    agrees: bool = True
    mismatch: str | None = None  # of kind, type or shape, which leaves no elements to compare
    elements: int = 0
    wrong_elements: int = 0
    max_error: float | None = None  # infinite where only one side is NaN
    rtol: float | None = None
    atol: float | None = None
    worst: dict[str, Any] | None = None  # `index`, `got` and `expected` of the wrong element that is furthest out


def difference(name: str, got: Any, expected: Any, tolerances: Tolerances) -> Difference:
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
        return _merged(name, [difference(name, *pair, tolerances) for pair in zip(got, expected, strict=True)])
    if got is None and expected is None:
        return Difference(name)
    return Difference(name, False, f"{_kind_of(got)}, where {_kind_of(expected)} was expected")


def _of_tensors(name: str, got: NDArray[Any], expected: NDArray[Any], tolerances: Tolerances) -> Difference:
    got, expected = (each.astype(object) if each.dtype.kind == "U" else each for each in (got, expected))
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return Difference(name, False, f"{_kind_of(got)}, where {_kind_of(expected)} was expected")
    rtol, atol = tolerances.of(got.dtype)
    found = Difference(name, elements=got.size, rtol=rtol, atol=atol)
    is_same = np.asarray(got == expected).reshape(-1)
    if got.dtype == object:
        is_wrong = excess = ~is_same
    else:
        wide = np.complex128 if got.dtype.kind == "c" else np.float64
        mine, theirs = got.astype(wide).reshape(-1), expected.astype(wide).reshape(-1)
        with np.errstate(all="ignore"):
            is_same |= np.isnan(mine) & np.isnan(theirs)
            errors = np.where(is_same, 0, np.nan_to_num(np.abs(mine - theirs), nan=np.inf, posinf=np.inf))
            excess = errors - (atol + rtol * np.where(np.isfinite(theirs), np.abs(theirs), 0))
        # Large integers that differ may be one float64.
        is_wrong = excess > 0 if rtol or atol else ~is_same
        found.max_error = float(errors.max(initial=0))
    found.wrong_elements = int(is_wrong.sum())
    if found.wrong_elements:
        at = int(np.where(is_wrong, excess, -np.inf).argmax())
        index = [int(each) for each in np.unravel_index(at, got.shape)]
        found.agrees = False
        found.worst = {"index": index, "got": to_plain(got.flat[at]), "expected": to_plain(expected.flat[at])}
    return found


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
