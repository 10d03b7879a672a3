"""Sizes that remember what lowering asked about them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, TypeAlias

from onnx_gpu.providers.cuda.sizes.bounds import is_nonnegative
from onnx_gpu.providers.cuda.sizes.division import divide
from onnx_gpu.providers.cuda.sizes.polynomial import Index, Operand, Polynomial, Symbol, Wrapper, plain

Guard: TypeAlias = tuple[Polynomial, Literal[">= 0", "== 0", "!= 0"]]

_ONLY_POSITIVE = "since only positive sizes share a plan"


def guard_holds(guard: Guard, sizes: Sequence[int]) -> bool:
    """For a single question. `compile_conditions` is for many."""
    try:
        value = guard[0].evaluate(sizes)
    except (ArithmeticError, ValueError):  # it relies on an earlier one, which has failed
        return False
    return {">= 0": value >= 0, "== 0": value == 0, "!= 0": value != 0}[guard[1]]


class Guards:
    """The facts about the input sizes that a plan relies on. It serves every run in which they all hold."""

    def __init__(self) -> None:
        # In the order of asking, so that a divisor is known to be positive before anything is divided by it.
        self.facts: dict[Guard, tuple[Any, str]] = {}  # each with the node that first asked, and its purpose
        self.node: Any = None
        self._purpose = ""

    @contextmanager
    def asking(self, purpose: str) -> Iterator[None]:
        """`purpose` completes "The plan needs n <= 16, ..." for the guards within."""
        outer, self._purpose = self._purpose, purpose
        try:
            yield
        finally:
            self._purpose = outer

    def _record(self, guard: Guard) -> None:
        self.facts.setdefault(guard, (self.node, self._purpose))

    def new_symbol(self, position: int, example: int) -> Dim:
        symbol = Symbol(position, example).as_index()
        self.facts[symbol + -1, ">= 0"] = None, _ONLY_POSITIVE  # type: ignore[index]
        return Dim(symbol, self)

    def pin(self, position: int, value: int) -> None:
        purpose = "since that size had never changed" if value > 0 else _ONLY_POSITIVE
        self.facts[Symbol(position, value).as_index() - value, "== 0"] = None, purpose  # type: ignore[index]

    def wrap(self, size: Operand) -> int | Dim:
        size = plain(size)
        return size if isinstance(size, int) else Dim(size, self)

    def is_nonnegative(self, size: Index) -> bool:
        if isinstance(size, int):
            return size >= 0
        holds = size.example >= 0
        fact = size if holds else -1 - size
        if isinstance(fact, Polynomial) and (fact, ">= 0") not in self.facts and not is_nonnegative(fact):
            self._record((fact, ">= 0"))
        return holds

    def is_zero(self, size: Index) -> bool:
        if isinstance(size, int):
            return size == 0
        if size.example == 0:
            self._record((size, "== 0"))
        elif (size, "!= 0") not in self.facts and not is_nonnegative(size - 1):
            self._record((size, "!= 0"))
        return size.example == 0


def _arithmetic(compute: Callable[[Polynomial, Index], Index]) -> Callable[[Dim, Any], Any]:
    def method(self: Dim, other: Any) -> Any:
        if isinstance(other, Polynomial):  # an index, which is no longer a size
            return compute(self.polynomial, other)
        if not isinstance(other, Dim) and not hasattr(other, "__index__"):
            return NotImplemented
        return self.guards.wrap(compute(self.polynomial, plain(other)))

    return method


class Dim(Wrapper):
    """A size that may differ between runs. Comparing it records a guard, and `int(dim)` pins it to this run's value."""

    __slots__ = ("guards", "polynomial")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, polynomial: Polynomial, guards: Guards) -> None:
        self.polynomial = polynomial
        self.guards = guards

    __add__ = __radd__ = _arithmetic(lambda own, other: own + other)
    __mul__ = __rmul__ = _arithmetic(lambda own, other: own * other)
    __sub__ = _arithmetic(lambda own, other: own - other)
    __rsub__ = _arithmetic(lambda own, other: other - own)

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __floordiv__(self, divisor: int | Dim) -> int | Dim:
        return self._divide(self, divisor)[0]

    def __rfloordiv__(self, dividend: int) -> int | Dim:
        return self._divide(dividend, self)[0]

    def __mod__(self, divisor: int | Dim) -> int | Dim:
        return self._divide(self, divisor)[1]

    def __rmod__(self, dividend: int) -> int | Dim:
        return self._divide(dividend, self)[1]

    def _divide(self, dividend: int | Dim, divisor: int | Dim) -> tuple[int | Dim, int | Dim]:
        if divisor <= 0:
            return divmod(int(dividend), int(divisor))
        quotient, rest = divide(dividend, divisor)
        return self.guards.wrap(quotient), self.guards.wrap(rest)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, float):
            return int(self) == other
        if not isinstance(other, Dim) and not hasattr(other, "__index__"):
            return NotImplemented
        return self.guards.is_zero(self.polynomial - other)  # type: ignore[operator]

    def __ge__(self, other: int | Dim) -> bool:
        return self.guards.is_nonnegative(self.polynomial - other)

    def __le__(self, other: int | Dim) -> bool:
        return self.guards.is_nonnegative(plain(other) - self.polynomial)

    def __gt__(self, other: int | Dim) -> bool:
        return not self <= other

    def __lt__(self, other: int | Dim) -> bool:
        return not self >= other

    def __bool__(self) -> bool:
        return self != 0

    def __int__(self) -> int:
        self.guards.is_zero(self.polynomial - self.polynomial.example)
        return self.polynomial.example

    def __repr__(self) -> str:
        """Its value in this run, for error messages."""
        return str(self.polynomial.example)
