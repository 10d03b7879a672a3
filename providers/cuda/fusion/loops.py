"""Arranges a fused kernel's loops: the order of the axes in memory, and which of them form a row."""

import itertools
from collections.abc import Iterator, Sequence

from onnx_gpu.providers.cuda.fusion.inlining import ReduceFirst
from onnx_gpu.providers.cuda.fusion.kernels import Store
from onnx_gpu.providers.cuda.sizes.division import Quotient
from onnx_gpu.providers.cuda.sizes.polynomial import (
    Index,
    Polynomial,
    Variable,
    coefficients_of,
    exact_quotient,
    example_of,
    multiply_all,
    variables_of,
)
from onnx_gpu.providers.cuda.values.rewrite import Rewriter
from onnx_gpu.providers.cuda.values.scalars import Load, Reduction, Scalar, walk
from onnx_gpu.providers.cuda.values.tensor import Tensor, element_count
from onnx_gpu.providers.cuda.values.views import has_shape

_OTHER_ROWS = "it is a reduction over other rows than those of the kernel that reads it"

FEWEST_INTERLEAVED_ROWS = 8  # with fewer, threads that step along one row waste little of what they load


def main_load(values: Sequence[Scalar], variables: Sequence[Variable]) -> Load | None:
    """From the largest buffer that the most of the variables index."""
    loads = (node for node in walk(values) if isinstance(node, Load))
    return max(
        loads,
        key=lambda load: (len(load.variables.intersection(variables)), example_of(load.buffer.size)),
        default=None,
    )


def main_strides(values: Sequence[Scalar], variables: Sequence[Variable]) -> dict[Variable, int]:
    """Roughly how far each variable moves in the main load."""
    if (main := main_load(values, variables)) is None:
        return {}
    strides: dict[Variable, int] = {}
    for atoms, coefficient in coefficients_of(main.position).items():
        stride = abs(example_of(coefficient))
        for variable in (variable for atom in atoms for variable in atom.variables):
            strides[variable] = min(stride, strides.get(variable, stride))
    return strides


def contiguous_end(order: Sequence[Variable], strides: dict[Variable, int]) -> tuple[Variable, ...]:
    """The last variables, as far back as they step through the input like one."""
    count = 1
    for inner, outer in itertools.pairwise(reversed(order)):
        if strides.get(outer) != strides[inner] * example_of(inner.extent):
            break
        count += 1
    return tuple(order[-count:])


def inherited_order(value: Scalar, variables: Sequence[Variable | None]) -> tuple[int, ...]:
    """The order of axes that the main input has in memory, so that reads and writes both run through it."""
    present = [variable for variable in variables if variable is not None]
    strides = main_strides([value], present)
    axes = [axis for axis, variable in enumerate(variables) if variable in strides]
    by_stride = iter(sorted(axes, key=lambda axis: -strides[variables[axis]]))  # type: ignore[index]
    return tuple(next(by_stride) if axis in axes else axis for axis in range(len(variables)))


def row_reductions(values: Sequence[Scalar]) -> list[Reduction]:
    return [node for node in walk(values) if isinstance(node, Reduction) and node.origin is not None]


class Splits:
    """Cuts a loop in two where the first of `leaders` divides its variable.

    A reduction must serve a whole group of the loop's values, as GroupNorm's does of the channels.
    """

    def __init__(self, leaders: Sequence[Reduction | Load], variables: Sequence[Variable]) -> None:
        self._parts: dict[Variable, tuple[Variable, Variable]] = {}
        for leader in leaders[:1]:
            for variable, members in _divided(leader, variables):
                groups = exact_quotient(variable.extent, members)
                if groups is not None and variable not in self._parts:
                    group, member = Variable(groups), Variable(members)
                    joined = {variable: group.as_index() * members + member.as_index()}
                    if isinstance(leader, Load) or member not in Rewriter(joined).scalar(leader).variables:
                        self._parts[variable] = group, member
        self._rewriter = Rewriter(
            {
                whole: group.as_index() * member.extent + member.as_index()
                for whole, (group, member) in self._parts.items()
            }
        )

    def loops(self, variables: Sequence[Variable]) -> tuple[Variable, ...]:
        return tuple(part for variable in variables for part in self._parts.get(variable, [variable]))

    def scalar(self, value: Scalar) -> Scalar:
        return self._rewriter.scalar(value) if self._parts else value

    def index(self, index: Index) -> Index:
        return self._rewriter.index(index) if self._parts else index

    def store(self, store: Store) -> Store:
        return Store(store.buffer, self.index(store.position), self.scalar(store.value))


def _divided(value: Scalar, variables: Sequence[Variable]) -> Iterator[tuple[Variable, int]]:
    """Each variable that an index within the value divides by a number, and that number."""
    indices = (index for node in walk([value]) for index in node.indices if isinstance(index, Polynomial))
    for atom in dict.fromkeys(atom for index in indices for atom in index.atoms):
        if isinstance(atom, Quotient) and isinstance(atom.divisor, int):
            yield from ((variable, atom.divisor) for variable in variables if atom.dividend == variable.as_index())


def iteration_count(variables: Sequence[Variable]) -> Index:
    return multiply_all(variable.extent for variable in variables)


def digits_of(position: Index, count: Index) -> list[Variable] | None:
    """The loop variables, outermost first, if with them `position` takes each value below `count` exactly once."""
    digits: list[Variable] = []
    stride: Index = 1
    steps = {step: atoms for atoms, step in coefficients_of(position).items() if step != 0}
    while stride in steps:
        match steps.pop(stride):
            case (Variable() as variable,):
                digits.insert(0, variable)
                stride = stride * variable.extent
            case _:
                return None
    return digits if not steps and stride == count and variables_of(position) == set(digits) else None


def row_variables(tensor: Tensor, value: Scalar, variables: Sequence[Variable]) -> frozenset[Variable] | None:
    """The variables that pick a row, or None for a kernel with no reduction. The others pick a column.

    All reductions of a row kernel give one value for each row, and run over as many elements as there are columns, if
    there are any. Raises ReduceFirst for one that does not.
    """
    reductions = row_reductions([value])
    if not reductions:
        return None
    leader = reductions[0]
    rows = frozenset(variables) if leader.origin is tensor else leader.variables.intersection(variables)
    row_count = iteration_count([variable for variable in variables if variable in rows])
    columns = [variable for variable in variables if variable not in rows] or leader.over
    for reduction in reductions:
        assert reduction.origin is not None
        fits = (
            reduction.variables == rows
            and element_count(reduction.origin) == row_count
            and iteration_count(reduction.over) == iteration_count(columns)
        )
        if not fits and reduction.origin is not tensor:
            raise ReduceFirst(reduction.origin, _OTHER_ROWS)
    return rows


def check_rows(reductions: Sequence[Reduction], result: Tensor, variables: Sequence[Variable]) -> None:
    """Raises ReduceFirst unless each gives one value for each element of `result`, and all have one length."""
    for reduction in reductions:
        assert reduction.origin is not None
        fits = (
            reduction.variables == frozenset(variables)
            and has_shape(reduction.origin, result.shape)
            and iteration_count(reduction.over) == iteration_count(reductions[0].over)
        )
        if not fits:
            raise ReduceFirst(reduction.origin, _OTHER_ROWS)
