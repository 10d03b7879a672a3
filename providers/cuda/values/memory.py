"""Buffers, and strided views of them."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from onnx_gpu.providers.cuda.sizes.division import recombine
from onnx_gpu.providers.cuda.sizes.polynomial import Index, Operand, add_all, example_of, plain
from onnx_gpu.providers.cuda.values.element_types import DType


@dataclass(eq=False)
class Buffer:
    """A flat run of elements.

    An activation has a slot in the slab, and a weight one in a block of weights. An external buffer (an input, an
    output, the error record) moves between runs, so kernels read its address from the parameter block, and libraries
    cannot touch it.
    """

    kind: Literal["activation", "weight", "external"]
    dtype: DType
    size: Index
    is_aligned: bool = True  # to 16 bytes; only a caller's tensor may not be
    array: NDArray[Any] | None = None  # a weight's elements, in row-major order
    key: Hashable = None  # plans share the upload of weights with one key
    # Instead of `array`, for a weight that is derived from others: it exists on the host only while it is uploaded.
    make_array: Callable[[], NDArray[Any]] | None = None

    @property
    def nbytes(self) -> Index:
        return self.size * self.dtype.itemsize

    def host_array(self) -> NDArray[Any]:
        """A weight's elements."""
        array = self.make_array() if self.make_array else self.array
        assert array is not None
        return array


@dataclass(frozen=True)
class View:
    """Strides and offset count elements. An axis of size 1 has stride 0."""

    buffer: Buffer
    strides: tuple[Index, ...]
    offset: Index = 0

    def position(self, index: Sequence[Index]) -> Index:
        return recombine(add_all([self.offset, *(at * stride for at, stride in zip(index, self.strides, strict=True))]))

    def host_array(self, shape: Sequence[Operand]) -> NDArray[Any]:
        """The elements of a view of a weight, with sizes that are all static."""
        dtype = self.buffer.dtype
        strides = [example_of(stride) * dtype.itemsize for stride in self.strides]
        start = np.ascontiguousarray(self.buffer.host_array()).reshape(-1)[example_of(self.offset) :]
        bits = as_strided(start.view(f"u{dtype.itemsize}"), list(map(example_of, shape)), strides, writeable=False)
        return bits.view(dtype)


def dense_strides(shape: Sequence[Operand], order: Sequence[int] | None = None) -> tuple[Index, ...]:
    """`order` lists the axes from the outermost in memory to the innermost; by default it is row-major."""
    strides: list[Index] = [0] * len(shape)
    stride: Index = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        if plain(shape[axis]) != 1:
            strides[axis], stride = stride, stride * plain(shape[axis])
    return tuple(strides)


def channels_last(rank: int) -> tuple[int, ...]:
    return 0, *range(2, rank), 1
