"""What a plan must know of a run's inputs, and which of their sizes it treats as symbols."""

import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from onnx_gpu.ir.types import type_of
from onnx_gpu.operators.sizes import Size
from onnx_gpu.providers.cuda.sizes.dim import Dim, Guards
from onnx_gpu.providers.cuda.sizes.polynomial import multiply_all
from onnx_gpu.providers.cuda.values.memory import Buffer
from onnx_gpu.providers.cuda.values.tensor import Tensor, from_array, from_host_values, in_buffer

_MAX_SYMBOLS_IN_A_VALUE = 16
_VARIES = "cuda.varies"
_AXIS_NAMES = "cuda.axis_names"
_ELEMENT_NAMES = "cuda.element_names"


def expect_to_vary(value: ir.Value) -> None:
    """Make a symbol of this integer from the first run on, rather than once it has been seen to change."""
    value.meta[_VARIES] = True


def pass_on_symbols(value: ir.Value, shape: Sequence[Size], elements: np.ndarray[Any, Any] | None) -> None:
    """What is symbolic in the segment that makes a value starts as a symbol in those that read it."""

    def names(sizes: Iterable[Any]) -> list[Hashable]:
        return [("size", size.polynomial) if isinstance(size, Dim) else None for size in sizes]

    value.meta[_AXIS_NAMES] = names(shape)
    if elements is not None and elements.dtype == object:
        value.meta[_ELEMENT_NAMES] = names(elements.flat)


# Every run builds and hashes one, so it is a plain tuple: the inputs' shapes; (input, bytes) for each whose value the
# host must know; the inputs that are not aligned to 16 bytes; and (input, output) where the two are one tensor.
InputFacts: TypeAlias = tuple[
    tuple[tuple[int, ...], ...], tuple[tuple[int, bytes], ...], tuple[int, ...], tuple[tuple[int, int], ...]
]


class Signature:
    """Splits the facts into `structure`, which a plan's must equal, and `sizes`, which must meet its guards.

    The sizes are the inputs' shapes, and the elements of the small integer inputs that the host must know.
    """

    def __init__(self, inputs: Sequence[ir.Value], facts: InputFacts) -> None:
        self._inputs = inputs
        self.shapes, contents, self._unaligned, self.overwritten = facts
        self._arrays = {at: _array(inputs[at], self.shapes[at], content) for at, content in contents}
        sizes_of: list[Sequence[int]] = list(self.shapes)
        fixed: list[Hashable] = list(map(len, self.shapes))
        for at, content in contents:
            array = self._arrays[at]
            sizes_of[at] = array.reshape(-1).tolist() if _holds_sizes(array) else ()
            fixed[at] = array.shape if _holds_sizes(array) else (array.shape, content)
        self.sizes = list(itertools.chain.from_iterable(sizes_of))
        self.structure = tuple(fixed), self._unaligned, self.overwritten

    def names(self) -> list[Hashable]:
        """For each size: the name of its axis, if that is declared dynamic."""
        names: list[Hashable] = []
        for position, (value, shape) in enumerate(zip(self._inputs, self.shapes, strict=True)):
            if (array := self._arrays.get(position)) is None:
                names += _dynamic_axis_names(value, len(shape))
            elif _holds_sizes(array):
                names += _element_names(value, array.size)
        return names

    def input_tensors(self, sizes: Sequence[Size]) -> list[Tensor]:
        """The inputs, with `sizes` in place of this run's."""
        remaining = iter(sizes)
        tensors = []
        for position, (value, shape) in enumerate(zip(self._inputs, self.shapes, strict=True)):
            dtype = type_of(value).leaf_dtype
            if (array := self._arrays.get(position)) is None:
                symbolic, is_aligned = [next(remaining) for _ in shape], position not in self._unaligned
                tensors.append(in_buffer(Buffer("external", dtype, multiply_all(symbolic), is_aligned), symbolic))
            elif _holds_sizes(array):
                elements = np.empty(array.size, object)
                elements[:] = [next(remaining) for _ in range(array.size)]
                tensors.append(from_host_values(elements.reshape(shape), dtype))
            else:
                tensors.append(from_array(array))
        return tensors


class SizeHistory:
    """A size is a symbol if the model declares it dynamic, or once it has been seen to change. Others are literals."""

    def __init__(self) -> None:
        self._first: dict[int, list[int]] = {}  # by the number of sizes
        self._changed: dict[int, set[int]] = {}

    def symbolic_sizes(self, signature: Signature, guards: Guards) -> list[Size]:
        count = len(signature.sizes)
        first, changed = self._first.setdefault(count, signature.sizes), self._changed.setdefault(count, set())
        changed.update(position for position, size in enumerate(signature.sizes) if size != first[position])
        # Sizes that look like one axis share a symbol, which lets their strides cancel. A guard says that they do.
        shared: dict[Hashable, Size] = {}
        sizes: list[Size] = []
        for position, (size, name) in enumerate(zip(signature.sizes, signature.names(), strict=True)):
            if size < 1 or (name is None and position not in changed):
                guards.pin(position, size)
                sizes.append(size)
                continue
            own = guards.new_symbol(position, size)
            common = shared.setdefault((name or first[position], size), own)
            sizes.append(common if common == own else own)
        return sizes


def _array(value: ir.Value, shape: tuple[int, ...], content: bytes) -> np.ndarray[Any, Any]:
    return np.frombuffer(content, type_of(value).leaf_dtype).reshape(shape)


def _holds_sizes(array: np.ndarray[Any, Any]) -> bool:
    return array.dtype.kind == "i" and array.size <= _MAX_SYMBOLS_IN_A_VALUE


def _element_names(value: ir.Value, count: int) -> list[Hashable]:
    return _inherited(value, _ELEMENT_NAMES, count) or [value if value.meta.get(_VARIES) else None] * count


def _inherited(value: ir.Value, key: str, count: int) -> list[Hashable]:
    names: list[Hashable] = value.meta.get(key, [])
    return names if len(names) == count else []


def _dynamic_axis_names(value: ir.Value, rank: int) -> list[Hashable]:
    declared = value.shape if value.is_graph_input() else None
    if declared is None or len(declared) != rank:
        return _inherited(value, _AXIS_NAMES, rank) or [None] * rank
    return [
        None if isinstance(size, int) and size >= 0 else getattr(size, "value", None) or ("axis", axis)
        for axis, size in enumerate(declared)
    ]
