"""Conditions on sizes that pick a variant of one kernel. Unlike a guard, one that fails costs no lowering."""

from collections.abc import Callable, Iterable, Iterator
from typing import Literal, TypeAlias, TypeVar

from onnx_gpu.providers.cuda.sizes.bounds import is_nonnegative
from onnx_gpu.providers.cuda.sizes.dim import Guard
from onnx_gpu.providers.cuda.sizes.division import remainder
from onnx_gpu.providers.cuda.sizes.polynomial import Index, Operand, plain

Condition: TypeAlias = tuple[Index, Literal[">= 0", "== 0"]]
_Result = TypeVar("_Result")


def at_most(size: Operand, limit: Operand) -> Condition:
    return plain(limit) - plain(size), ">= 0"


def exceeds(size: Operand, limit: int) -> Condition:
    return at_most(limit + 1, size)


def is_multiple(size: Operand, factor: int) -> Condition:
    return remainder(size, factor), "== 0"


def undecided(conditions: Iterable[Condition]) -> tuple[Guard, ...] | None:
    """Those that only a run can tell. None if one can never hold."""
    left: list[Guard] = []
    for size, comparison in conditions:
        if is_nonnegative(-1 - size) or (comparison == "== 0" and is_nonnegative(size - 1)):
            return None
        if not isinstance(size, int) and not (comparison == ">= 0" and is_nonnegative(size)):
            left.append((size, comparison))
    return tuple(left)


class Case:
    """One way through code that asks about sizes. Its answers are made up, and are true where `conditions` hold."""

    def __init__(self, script: Iterable[bool] = ()) -> None:
        self._script = iter(script)
        self.answers: list[bool] = []
        self.conditions: tuple[Guard, ...] = ()

    def has(self, *conditions: Condition) -> bool:
        """After a no, the code must be right whether or not they hold."""
        if not (left := undecided(conditions)):
            return left is not None
        self.answers.append(next(self._script, True))
        self.conditions += left if self.answers[-1] else ()
        return self.answers[-1]


def in_every_case(make: Callable[[Case], _Result]) -> Iterator[tuple[tuple[Guard, ...], _Result]]:
    """A run wants the first result whose conditions hold. The last has none."""
    script: list[bool] = []
    while True:
        result = make(case := Case(script))
        yield case.conditions, result
        if not any(case.answers):
            return
        last_yes = max(at for at, answer in enumerate(case.answers) if answer)
        script = [*case.answers[:last_yes], False]
