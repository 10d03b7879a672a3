"""Horizontal (QKV) fusion: the weights of several GEMMs side by side, each padded to whole 16-byte accesses."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onnx_gpu.device.arena import align
from onnx_gpu.providers.cuda.target import VECTOR_BYTES
from onnx_gpu.providers.cuda.values.memory import Buffer, View
from onnx_gpu.providers.cuda.values.tensor import Tensor, in_buffer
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
        return all(buffer.key is not None for buffer in (self.view.buffer, self.bias) if buffer)


def padded_width(columns: Columns) -> int:
    return align(columns.width, VECTOR_BYTES // columns.weights.dtype.itemsize)


def join_weights(parts: Sequence[Columns]) -> Tensor:
    """In the first part's layout, so that joining them transposes nothing."""
    depth, dtype = int(parts[0].weights.shape[0]), parts[0].weights.dtype
    shape = depth, sum(map(padded_width, parts))
    order = (1, 0) if parts[0].view.strides[0] == 1 else (0, 1)

    def joined() -> NDArray[Any]:
        whole = np.zeros(shape, dtype, "F" if order == (1, 0) else "C")
        for part, target in zip(parts, _slices(whole, parts), strict=True):
            target[...] = part.view.host_array(target.shape)
        return whole.transpose(order)

    key = (
        "joined",
        *((part.view.buffer.key, part.view.offset, part.view.strides, part.weights.shape) for part in parts),
    )
    return in_buffer(_buffer_of(derived_weight(shape, dtype, joined, key)), shape, order)


def join_biases(parts: Sequence[Columns]) -> Buffer | None:
    if not any(part.bias for part in parts):
        return None
    width, dtype = sum(map(padded_width, parts)), parts[0].weights.dtype

    def joined() -> NDArray[Any]:
        whole = np.zeros(width, dtype)
        for part, target in zip(parts, _slices(whole, parts), strict=True):
            if part.bias:
                target[...] = part.bias.host_array().reshape(-1)[: part.width]
        return whole

    key = ("joined biases", *((part.bias and part.bias.key, part.width) for part in parts))
    return _buffer_of(derived_weight([width], dtype, joined, key))


def _slices(whole: NDArray[Any], parts: Sequence[Columns]) -> list[NDArray[Any]]:
    starts = np.cumsum([0, *map(padded_width, parts)])
    return [whole[..., start : start + part.width] for start, part in zip(starts, parts, strict=False)]


def _buffer_of(weight: Tensor) -> Buffer:
    assert weight.view is not None
    return weight.view.buffer
