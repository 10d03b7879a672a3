"""A custom operator's shapes as text, such as `[..., n], [n] -> [..., 2 * n]`.

As text, a rule serves plain and symbolic sizes alike, and no code of the user's ever meets a symbolic one.
"""

import ast
import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from onnx_gpu.operators.sizes import Shape, Size

_ANY_AXES = "..."
_ARITHMETIC: dict[type[ast.operator], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


class ShapeRule:
    """Raises ValueError for a malformed rule, and later for inputs that do not fit it."""

    def __init__(self, text: str, integer_attributes: Collection[str]) -> None:
        self._text = text
        left, arrow, right = text.partition("->")
        if not arrow:
            raise ValueError("it needs '->' between the inputs and the outputs")
        self.inputs, self.outputs = _parse_side(left), _parse_side(right)
        for axis in (axis for axes in self.inputs for axis in axes):
            if not (_name(axis) or _is_integer(axis)):
                raise ValueError(f"an input's axis is a name, a number or '...', not {ast.unparse(axis)!r}")
        names = (name for axes in self.inputs for name in map(_name, axes) if name and name not in integer_attributes)
        self.size_names = tuple(dict.fromkeys(names))
        known = {*self.size_names, *integer_attributes}
        for axis in (axis for axes in self.outputs for axis in axes):
            _check_formula(axis, known)

    def __repr__(self) -> str:
        return f"ShapeRule({self._text!r})"

    def apply(self, shapes: Sequence[Shape], attributes: Mapping[str, Any]) -> tuple[list[Size], list[Shape]]:
        """A size for each of `size_names`, and the shapes of the outputs."""
        bound: dict[str, Shape] = {name: (value,) for name, value in attributes.items() if isinstance(value, int)}
        for position, (axes, shape) in enumerate(zip(self.inputs, shapes, strict=True)):
            if not _match(axes, tuple(shape), bound):
                raise ValueError(f"input {position} does not fit the shapes {self._text!r}")
        results = [tuple(size for axis in axes for size in _evaluate(axis, bound)) for axes in self.outputs]
        if any(size < 0 for shape in results for size in shape):
            raise ValueError(f"the shapes {self._text!r} give an output a negative size")
        return [math.prod(bound[name]) for name in self.size_names], results


def _parse_side(text: str) -> list[list[ast.expr]]:
    try:
        parsed = ast.parse(f"[{text}]", mode="eval").body
    except SyntaxError as error:
        raise ValueError(f"{text.strip()!r} is no list of shapes") from error
    shapes = []
    for shape in parsed.elts if isinstance(parsed, ast.List) else [parsed]:
        if not isinstance(shape, ast.List):
            raise ValueError(f"a shape is written in brackets, and {ast.unparse(shape)!r} is not")
        if list(map(_name, shape.elts)).count(_ANY_AXES) > 1:
            raise ValueError("a shape may have '...' only once")
        shapes.append(shape.elts)
    return shapes


def _name(axis: ast.expr) -> str | None:
    if isinstance(axis, ast.Constant) and axis.value is ...:
        return _ANY_AXES
    return axis.id if isinstance(axis, ast.Name) else None


def _is_integer(axis: ast.expr) -> bool:
    return isinstance(axis, ast.Constant) and type(axis.value) is int


def _check_formula(axis: ast.expr, known: Collection[str]) -> None:
    if isinstance(axis, ast.BinOp) and type(axis.op) in _ARITHMETIC:
        for operand in (axis.left, axis.right):
            _check_formula(operand, set(known) - {_ANY_AXES})
    elif not _is_integer(axis) and _name(axis) not in known:
        raise ValueError(
            f"an output's axis is made of + - * //, numbers, the inputs' axes and int attributes, "
            f"and cannot have {ast.unparse(axis)!r} there"
        )


def _match(axes: Sequence[ast.expr], shape: Shape, bound: dict[str, Shape]) -> bool:
    spare = len(shape) - len(axes)
    if spare < -1 or (spare and _ANY_AXES not in map(_name, axes)):
        return False
    for axis in axes:
        name = _name(axis)
        count = 1 + spare if name == _ANY_AXES else 1
        sizes, shape = shape[:count], shape[count:]
        if sizes != (bound.setdefault(name, sizes) if name else _evaluate(axis, bound)):
            return False
    return True


def _evaluate(axis: ast.expr, bound: Mapping[str, Shape]) -> Shape:
    if isinstance(axis, ast.BinOp):
        return (_ARITHMETIC[type(axis.op)](*_evaluate(axis.left, bound), *_evaluate(axis.right, bound)),)
    name = _name(axis)
    return bound[name] if name else (ast.literal_eval(axis),)
