"""Scalar expressions: how to compute one element. Build them with the functions here, which fold constants.

An expression's type is a compute type, so it is never float16: `cast` rounds a value and widens it again.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import onnx_ir as ir

from onnx_gpu.providers.cuda.sizes.bounds import is_nonnegative
from onnx_gpu.providers.cuda.sizes.division import Division, floor_divide
from onnx_gpu.providers.cuda.sizes.interning import interned
from onnx_gpu.providers.cuda.sizes.polynomial import (
    Atom,
    Index,
    Operand,
    Polynomial,
    Variable,
    Wrapper,
    plain,
    variables_of,
)
from onnx_gpu.providers.cuda.values.element_types import (
    BOOL,
    INT64,
    DType,
    compute_type,
    highest,
    is_narrow,
    lowest,
    nearest,
)
from onnx_gpu.providers.cuda.values.memory import Buffer
from onnx_gpu.providers.cuda.values.primitives import PRIMITIVES, SLOW, Primitive

if TYPE_CHECKING:
    from onnx_gpu.providers.cuda.values.tensor import Tensor

Number: TypeAlias = "Scalar | float | int | bool | np.generic | Wrapper"


def _operator(primitive: str) -> Callable[[Scalar, Number], Scalar]:
    return lambda self, other: apply(primitive, self, other)


def _reflected(primitive: str) -> Callable[[Scalar, Number], Scalar]:
    return lambda self, other: apply(primitive, other, self)


class Scalar:
    """A node. Python's arithmetic, `<`, `<=`, `&`, `|` and `~` build others; for equality there is `equal`."""

    __array_ufunc__ = None  # so that a numpy scalar on the left defers to us
    cost = 0  # of this node alone, counted in additions

    def __init__(self, dtype: DType, operands: tuple[Scalar, ...] = (), indices: tuple[Index, ...] = ()) -> None:
        self.dtype, self.operands, self.indices = dtype, operands, indices
        self.variables: frozenset[Variable] = frozenset().union(
            *(operand.variables for operand in operands), *map(variables_of, indices)
        )

    def rebuild(self, operands: Sequence[Scalar], indices: Sequence[Index]) -> Scalar:
        """The same operation on other operands and indices."""
        return self

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _operator("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _operator("divide"), _reflected("divide")
    __lt__, __gt__ = _operator("less"), _reflected("less")
    __le__, __ge__ = _operator("less_equal"), _reflected("less_equal")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")

    def __neg__(self) -> Scalar:
        return apply("negate", self)

    def __abs__(self) -> Scalar:
        return apply("abs", self)

    def __invert__(self) -> Scalar:
        return apply("not", self)

    def __bool__(self) -> bool:
        raise TypeError("a scalar expression has no value until its kernel runs")


class Constant(Scalar):
    def __init__(self, dtype: DType, bits: bytes) -> None:
        super().__init__(dtype)
        self.value = np.frombuffer(bits, dtype)[0]


class IndexValue(Scalar):
    """An index or a size, as a number."""

    def __init__(self, index: Polynomial, dtype: DType) -> None:
        super().__init__(dtype, indices=(index,))

    def rebuild(self, operands: Sequence[Scalar], indices: Sequence[Index]) -> Scalar:
        return value_of(indices[0], self.dtype)


class NonNegative(Scalar):
    def __init__(self, index: Polynomial) -> None:
        super().__init__(BOOL, indices=(index,))

    def rebuild(self, operands: Sequence[Scalar], indices: Sequence[Index]) -> Scalar:
        return at_least(indices[0], 0)


class Apply(Scalar):
    def __init__(self, name: str, operands: tuple[Scalar, ...]) -> None:
        primitive = PRIMITIVES[name]
        self.name, self.cost = name, primitive.cost
        super().__init__(BOOL if primitive.gives_bool else operands[0].dtype, operands)

    @property
    def primitive(self) -> Primitive:
        """Looked up, since a plan may hold the formula of a size, but no function."""
        return PRIMITIVES[self.name]

    def rebuild(self, operands: Sequence[Scalar], indices: Sequence[Index]) -> Scalar:
        return apply(self.name, *operands)


class Select(Scalar):
    cost = 1

    def __init__(self, condition: Scalar, if_true: Scalar, if_false: Scalar) -> None:
        super().__init__(if_true.dtype, (condition, if_true, if_false))

    def rebuild(self, operands: Sequence[Scalar], indices: Sequence[Index]) -> Scalar:
        return select(*operands)


class Convert(Scalar):
    """Gives the nearest value that the element type `target` can hold."""

    cost = 1

    def __init__(self, value: Scalar, target: DType) -> None:
        super().__init__(compute_type(target), (value,))
        self.target = target

    def rebuild(self, operands: Sequence[Scalar], indices: Sequence[Index]) -> Scalar:
        return cast(operands[0], self.target)


class Reinterpret(Scalar):
    """Reads the bits of a value, held in the element type `source`, as the equally wide type `target`."""

    def __init__(self, value: Scalar, source: DType, target: DType) -> None:
        super().__init__(compute_type(target), (value,))
        self.source, self.target = source, target

    def rebuild(self, operands: Sequence[Scalar], indices: Sequence[Index]) -> Scalar:
        return reinterpret(operands[0], self.source, self.target)


class Read(Scalar):
    """An element of a tensor. Fusion replaces it by a load, or by the tensor's own definition."""

    def __init__(self, tensor: Tensor, index: tuple[Index, ...]) -> None:
        super().__init__(compute_type(tensor.dtype), indices=index)
        self.tensor = tensor

    def rebuild(self, operands: Sequence[Scalar], indices: Sequence[Index]) -> Scalar:
        return self.tensor[tuple(indices)]


class Load(Scalar):
    """An element of a buffer; or where the mask is false, 0 and no access."""

    def __init__(self, buffer: Buffer, position: Index, mask: Scalar) -> None:
        super().__init__(compute_type(buffer.dtype), (mask,), (position,))
        self.buffer, self.position, self.mask = buffer, position, mask

    def rebuild(self, operands: Sequence[Scalar], indices: Sequence[Index]) -> Scalar:
        return load(self.buffer, indices[0], operands[0])


class Masked(Scalar):
    """A value that matters only where the mask is true. Elsewhere its indices may be out of range."""

    def __init__(self, mask: Scalar, value: Scalar) -> None:
        super().__init__(value.dtype, (mask, value))

    def rebuild(self, operands: Sequence[Scalar], indices: Sequence[Index]) -> Scalar:
        return masked(*operands)


class CheckedIndex(Scalar):
    """An index from a tensor; a negative one may count `from_end`. A bad one is reported, and replaced by 0."""

    cost = SLOW

    def __init__(self, value: Scalar, size: Index, node: ir.Node, mask: Scalar, from_end: bool) -> None:
        super().__init__(INT64, (value, mask), (size,))
        self.node, self.from_end = node, from_end

    def rebuild(self, operands: Sequence[Scalar], indices: Sequence[Index]) -> Scalar:
        value, mask = operands
        if isinstance(value, Constant):
            given = int(value.value)
            position = indices[0] + given if given < 0 and self.from_end else given
            if is_nonnegative(position) and is_nonnegative(indices[0] - 1 - position):
                return value_of(position)
        return interned(CheckedIndex, value, indices[0], self.node, mask, self.from_end)


class Reduction(Scalar):
    """`body`, combined by a primitive over all values of the variables `over`.

    One with an `origin` is computed by many threads together, in a row kernel; if a kernel cannot hold it, the tensor
    `origin`, whose elements it defines, is stored instead. One without is a loop in a single thread.
    """

    def __init__(self, combine: str, body: Scalar, over: tuple[Variable, ...], origin: Tensor | None) -> None:
        super().__init__(body.dtype, (body,))
        self.combine, self.body, self.over, self.origin = combine, body, over, origin
        self.variables = body.variables.difference(over)
        self.cost = 8 * SLOW

    def rebuild(self, operands: Sequence[Scalar], indices: Sequence[Index]) -> Scalar:
        return interned(Reduction, self.combine, operands[0], self.over, self.origin)


class PerRun(Scalar):
    """An int64 that the host draws once for each run, such as a random seed."""

    def __init__(self, node: ir.Node, draw: Callable[[], int]) -> None:
        super().__init__(INT64)
        self.node, self.draw = node, draw


class Supplied(Scalar):
    """A value that a template kernel has in its registers, and hands to one of its element functions."""


class Indirect(Atom):
    """A computed value used as an index. It must lie below `extent`, even where it is masked."""

    least = 0

    def __init__(self, value: Scalar, extent: Index) -> None:
        super().__init__()
        self.value, self.extent = value, extent
        self.variables = value.variables
        self.limits = 0, extent - 1


def constant(value: float | int | bool | np.generic, dtype: DType) -> Constant:
    dtype = compute_type(dtype)
    with np.errstate(all="ignore"):
        return interned(Constant, dtype, np.asarray(value).astype(dtype).tobytes())


TRUE, FALSE = constant(True, BOOL), constant(False, BOOL)


def as_scalar(value: Number, dtype: DType) -> Scalar:
    if isinstance(value, Scalar):
        if value.dtype != compute_type(dtype):
            raise TypeError(f"an expression of type {value.dtype} was given where {dtype} is needed")
        return value
    return value_of(value, dtype) if isinstance(value, Wrapper) else constant(value, dtype)


def value_of(index: Operand, dtype: DType = INT64) -> Scalar:
    index = plain(index)
    return constant(index, dtype) if isinstance(index, int) else interned(IndexValue, index, compute_type(dtype))


def _common(values: Sequence[Number]) -> tuple[Scalar, ...]:
    dtype = next(value.dtype for value in values if isinstance(value, Scalar))
    return tuple(as_scalar(value, dtype) for value in values)


def apply(name: str, *values: Number) -> Scalar:
    """A primitive on operands of one type, which plain numbers and sizes take on."""
    operands = _common(values)
    constants = [operand.value for operand in operands if isinstance(operand, Constant)]
    if len(constants) == len(operands):
        primitive = PRIMITIVES[name]
        with np.errstate(all="ignore"):
            return constant(primitive.fold(*constants), BOOL if primitive.gives_bool else operands[0].dtype)
    if name == "power" and isinstance(exponent := operands[1], Constant) and exponent.value in (1, 2, 3):
        return combine_all("multiply", [operands[0]] * int(exponent.value))  # as norms and GELU are spelt
    if name in ("and", "or") and operands[0].dtype == BOOL:
        neutral, deciding = (TRUE, FALSE) if name == "and" else (FALSE, TRUE)
        left = [operand for operand in dict.fromkeys(operands) if operand is not neutral]
        if len(left) == 1 or deciding in left:
            return deciding if deciding in left else left[0]
    return interned(Apply, name, operands)


def equal(first: Number, second: Number) -> Scalar:
    return apply("equal", first, second)


def is_nan(value: Scalar) -> Scalar:
    return ~equal(value, value)


def minimum(first: Number, second: Number) -> Scalar:
    return apply("minimum", first, second)


def maximum(first: Number, second: Number) -> Scalar:
    return apply("maximum", first, second)


def clamp(value: Scalar, least: Number, greatest: Number) -> Scalar:
    return minimum(maximum(value, least), greatest)


def combine_all(name: str, values: Sequence[Scalar]) -> Scalar:
    """Pairwise, which keeps the expression shallow."""
    if len(values) == 1:
        return values[0]
    middle = (len(values) + 1) // 2
    return apply(name, combine_all(name, values[:middle]), combine_all(name, values[middle:]))


def identity_of(combine: str, dtype: DType) -> Scalar:
    return constant({"add": 0, "multiply": 1, "maximum": lowest(dtype), "minimum": highest(dtype)}[combine], dtype)


def select(condition: Scalar, if_true: Number, if_false: Number) -> Scalar:
    """Both values are computed, so both must be safe to compute. `choose` is for when they are not."""
    first, second = _common((if_true, if_false))
    if isinstance(condition, Constant) or first is second:
        return second if condition is FALSE else first
    return interned(Select, condition, first, second)


def masked(mask: Scalar, value: Scalar) -> Scalar:
    if mask is FALSE:
        return constant(0, value.dtype)
    return value if mask is TRUE or isinstance(value, Constant) else interned(Masked, mask, value)


def choose(condition: Scalar, if_true: Number, if_false: Number) -> Scalar:
    """Like `select`, but each side reads memory only where it is the one chosen."""
    first, second = _common((if_true, if_false))
    return select(condition, masked(condition, first), masked(~condition, second))


def is_held_as(value: Scalar, dtype: DType) -> bool:
    """Whether it has that type, or was only widened from it."""
    source = value.buffer.dtype if isinstance(value, Load) else value.target if isinstance(value, Convert) else None
    return dtype == value.dtype or (source is not None and dtype == source)


def cast(value: Scalar, target: DType) -> Scalar:
    """A float becomes an integer by truncating and saturating, NaN giving 0. An integer keeps its low bits."""
    if is_held_as(value, target):
        return value
    if not isinstance(value, Constant):
        return interned(Convert, value, target)
    number = value.value
    if value.dtype.kind == "f" and compute_type(target).kind in "iu":
        number = 0 if math.isnan(number) else int(min(max(float(number), lowest(target)), highest(target)))
    with np.errstate(all="ignore"):
        return constant(nearest(number, target) if is_narrow(target) else number, target)


def reinterpret(value: Scalar, source: DType, target: DType) -> Scalar:
    if not isinstance(value, Constant):
        return interned(Reinterpret, value, source, target)
    with np.errstate(all="ignore"):
        return constant(np.asarray([value.value]).astype(source).view(target)[0], target)


def at_least(index: Operand, least: Operand) -> Scalar:
    difference = plain(index) - plain(least)
    if is_nonnegative(difference) or is_nonnegative(-1 - difference):
        return constant(is_nonnegative(difference), BOOL)
    assert isinstance(difference, Polynomial)
    # `4 * i + lane >= 32` is `i >= 8` for every lane, which lets the lanes share one load.
    factor = math.gcd(*(factor for monomial, factor in difference.terms.items() if monomial))
    return interned(NonNegative, floor_divide(difference, factor))


def within(index: Operand, extent: Operand) -> Scalar:
    return at_least(index, 0) & at_least(plain(extent) - 1, index)


def all_of(conditions: Sequence[Scalar]) -> Scalar:
    return combine_all("and", conditions) if conditions else TRUE


def load(buffer: Buffer, position: Index, mask: Scalar) -> Scalar:
    if mask is FALSE:
        return constant(0, buffer.dtype)
    if isinstance(position, int) and not buffer.is_data and (array := buffer.array) is not None:
        elements = array.squeeze().flat  # `flat` takes only 32 of numpy's 64 axes
        return constant(elements[position] if 0 <= position < array.size else 0, buffer.dtype)
    return interned(Load, buffer, position, mask)


def as_index(value: Scalar, extent: Operand) -> Index:
    """Use a value as an index. The caller has made sure that it is at least 0 and below `extent`."""
    if isinstance(value, Constant):
        return int(value.value)
    if isinstance(value, IndexValue):
        return value.indices[0]
    return interned(Indirect, value, plain(extent)).as_index()


def is_computed(index: Index) -> bool:
    return isinstance(index, Polynomial) and any(isinstance(atom, Indirect) for atom in index.atoms)


def checked_index(value: Scalar, size: Operand, node: ir.Node, *, from_end: bool = True) -> Scalar:
    """A position on an axis of `size`, from a value in the model's data. If it is out of range, `node` fails."""
    return interned(CheckedIndex, cast(value, INT64), plain(size), node, TRUE, from_end)


def lookup(entries: Sequence[Scalar], position: Index) -> Scalar:
    if isinstance(position, int) or len(entries) == 1:
        return entries[position] if isinstance(position, int) and 0 <= position < len(entries) else entries[0]
    middle = len(entries) // 2
    return select(
        at_least(position, middle), lookup(entries[middle:], position - middle), lookup(entries[:middle], position)
    )


def walk(roots: Sequence[Scalar]) -> Iterator[Scalar]:
    """Every node once, each before its operands, including those that compute an index."""
    seen: set[Any] = set()
    pending: list[Scalar | Atom] = list(reversed(roots))
    while pending:
        node = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        indices: Sequence[Index] = ()
        if isinstance(node, Scalar):
            yield node
            pending += reversed(node.operands)
            indices = node.indices
        elif isinstance(node, Indirect):
            pending.append(node.value)
        elif isinstance(node, Division):
            indices = (node.dividend,)
        pending += [atom for index in indices if isinstance(index, Polynomial) for atom in index.atoms]
