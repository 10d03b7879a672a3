"""Turns a plan's sizes and guards into straight-line Python, since each new shape evaluates them all."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from onnx_gpu.providers.cuda.sizes.division import Division, Quotient
from onnx_gpu.providers.cuda.sizes.polynomial import Atom, Index, Polynomial, Symbol

Nested: TypeAlias = "Index | Sequence[Nested]"


def compile_sizes(sizes: Nested) -> Callable[[Sequence[int]], Any]:
    """A function from a run's input sizes to the values of `sizes`, as tuples that are nested alike."""
    source = _Source()
    return source.finish(source.nested(sizes))


def compile_conditions(conditions: Iterable[tuple[Polynomial, str]]) -> Callable[[Sequence[int]], bool]:
    """Each is a size and a comparison such as `>= 0`. None is evaluated once an earlier one has failed."""
    source = _Source()
    for size, comparison in conditions:
        source.lines.append(f"if not {source.name_of(size)} {comparison}: return False")
    return source.finish("True")


def compile_choices(
    choices: Iterable[Sequence[Sequence[tuple[Polynomial, str]]]],
) -> Callable[[Sequence[int]], tuple[int, ...]]:
    """For each list of options, gives the position of the first whose conditions all hold, or else its length."""
    source, results = _Source(), []
    for options in choices:
        tests = (" and ".join(f"{source.name_of(size)} {comparison}" for size, comparison in each) for each in options)
        results.append("".join(f"{at} if {test} else " for at, test in enumerate(tests)) + f"{len(options)}, ")
    return source.finish(f"({''.join(results)})")


class _Source:
    """It holds only integers and names of our own, never a model's text."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[Polynomial | Atom | str, str] = {}
        self._opaque: list[Atom] = []

    def nested(self, sizes: Nested) -> str:
        if isinstance(sizes, int | Polynomial):
            return self.name_of(sizes)
        # Equal tuples are one object. A decoder keeps those of each step, and many would set off the garbage collector.
        code = f"({''.join(self.nested(each) + ', ' for each in sizes)})"
        return self._names.get(code) or self._define(code, code)

    def name_of(self, size: Index | Atom) -> str:
        if isinstance(size, int):
            return f"({size:d})"
        return self._names.get(size) or self._define(size, self._code(size))

    def _define(self, key: Polynomial | Atom | str, code: str) -> str:
        name = self._names[key] = f"v{len(self._names)}"
        self.lines.append(f"{name} = {code}")
        return name

    def finish(self, result: str) -> Callable[[Sequence[int]], Any]:
        body = "".join(f" {line}\n" for line in (*self.lines, f"return {result}"))
        scope: dict[str, Any] = {"opaque": self._opaque}
        exec(f"def evaluate(symbols):\n{body}", scope)
        return scope.pop("evaluate")  # type: ignore[no-any-return]

    def _code(self, size: Polynomial | Atom) -> str:
        if isinstance(size, Polynomial):
            products = (
                [*map(self.name_of, atoms), *[self.name_of(factor)] * (factor != 1 or not atoms)]
                for atoms, factor in size.terms.items()
            )
            return " + ".join(map(" * ".join, products))
        if isinstance(size, Symbol):
            return f"symbols[{size.position:d}]"
        if isinstance(size, Division):
            operator = "//" if isinstance(size, Quotient) else "%"
            return f"{self.name_of(size.dividend)} {operator} {self.name_of(size.divisor)}"
        self._opaque.append(size)
        return f"opaque[{len(self._opaque) - 1}].evaluate(symbols)"
