"""Horizontal (QKV) fusion: the weights of several GEMMs side by side, each padded to whole 16-byte accesses."""

from collections.abc import Sequence
from typing import NamedTuple

from onnx_gpu.device.arena import align
from onnx_gpu.providers.cuda.target import VECTOR_BYTES
from onnx_gpu.providers.cuda.values.memory import Buffer, View
from onnx_gpu.providers.cuda.values.recipes import Derived, Recipe
from onnx_gpu.providers.cuda.values.tensor import Tensor
from onnx_gpu.providers.cuda.values.weights import derived_weight


class Columns(NamedTuple):
    """A stored weight matrix of [k, n], and perhaps a bias."""

    weights: Tensor
    bias: Buffer | None

    @property
    def view(self) -> View:
        assert self.weights.view is not None
        return self.weights.view

    @property
    def width(self) -> int:
        return int(self.weights.shape[1])

    @property
    def is_shared_by_plans(self) -> bool:
        return all(buffer.is_shared for buffer in (self.view.buffer, self.bias) if buffer)


def padded_width(columns: Columns) -> int:
    return align(columns.width, VECTOR_BYTES // columns.weights.dtype.itemsize)


def join_weights(parts: Sequence[Columns]) -> Tensor:
    """In the first part's layout, so that joining them transposes nothing."""
    depth, dtype = int(parts[0].weights.shape[0]), parts[0].weights.dtype
    shape = depth, sum(map(padded_width, parts))
    order = (1, 0) if parts[0].view.strides[0] == 1 else (0, 1)

    pieces: list[Recipe] = []
    for part in parts:
        pieces.append(part.view.recipe(part.weights.shape, order))
        padding = depth, padded_width(part) - part.width
        pieces.append(Derived("full", (), (tuple(padding[axis] for axis in order), 0, dtype)))
    return derived_weight(shape, dtype, Derived("concat", tuple(pieces), (order.index(1),)), order)


def join_biases(parts: Sequence[Columns]) -> Buffer | None:
    if not any(part.bias for part in parts):
        return None
    dtype = parts[0].weights.dtype
    pieces: list[Recipe] = []
    for part in parts:
        pieces += [View(part.bias, (1,)).recipe([part.width])] if part.bias else []
        pieces.append(Derived("full", (), ((padded_width(part) - (part.width if part.bias else 0),), 0, dtype)))
    return Buffer("weight", dtype, sum(map(padded_width, parts)), recipe=Derived("concat", tuple(pieces), (0,)))
