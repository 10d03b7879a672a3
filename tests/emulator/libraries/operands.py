"""A library's operands in emulated device memory, whose addresses are host addresses."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_gpu.providers.cuda.launch import Region


@dataclass(frozen=True)
class Operand:
    address: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    alignment: int  # in bytes: what the library was promised

    @classmethod
    def workspace(cls, address: int, nbytes: int, alignment: int) -> "Operand | None":
        return cls(address, np.dtype(np.uint8), (nbytes,), (1,), alignment) if nbytes else None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def span_bytes(self) -> int:
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize

    def region(self, *, written: bool) -> Region:
        return Region(self.address, self.span_bytes, read=not written, written=written)

    def array(self) -> NDArray[Any]:
        # numpy's own way to wrap an address; a ctypes array would leave a new type behind for every length.
        memory = np.asarray(_Bytes(self.address, self.span_bytes))
        return np.ndarray(self.shape, self.dtype, memory, 0, [stride * self.dtype.itemsize for stride in self.strides])

    def load(self, *, tf32: bool = False) -> NDArray[Any]:
        """The values in the type that the library computes in; or for integers, in one whose sums are exact."""
        is_wide = self.dtype == np.float64 or self.dtype.kind == "i"
        values = self.array().astype(np.float64 if is_wide else np.float32, copy=False)
        return round_to_tf32(values) if tf32 else values

    def overlaps(self, other: "Operand") -> bool:
        if self.address + self.span_bytes <= other.address or other.address + other.span_bytes <= self.address:
            return False
        return np.shares_memory(self.array(), other.array())  # strided operands may interleave without touching

    def overlaps_itself(self) -> bool:
        reach = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride < reach:
                return True
            reach += (size - 1) * stride
        return False


class _Bytes:
    def __init__(self, address: int, nbytes: int) -> None:
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (nbytes,), "data": (address, False)}


def round_to_tf32(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """Keep 10 bits of the mantissa, rounding to nearest with ties away from zero, as `cvt.rna.tf32` does."""
    bits = values.view(np.uint32) + np.uint32(0x1000)
    bits &= np.uint32(0xFFFFE000)
    rounded = bits.view(np.float32)
    np.copyto(rounded, values, where=np.isnan(values))  # the carry would turn the poison pattern into zero
    return rounded
