"""Checks on the shape, element type and address that a caller gives for a tensor."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from onnx_gpu.errors import InvalidArgument


def checked_shape(shape: Sequence[int]) -> tuple[int, ...]:
    sizes = tuple(map(operator.index, shape))
    if any(size < 0 for size in sizes):
        raise InvalidArgument(f"a shape cannot have negative sizes: {list(sizes)}")
    return sizes


def checked_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    checked = np.dtype(dtype)
    if checked.kind in "OSUT":
        raise InvalidArgument(f"memory for a GPU holds numbers or booleans, not {checked}")
    return checked if checked.isnative else checked.newbyteorder("=")


def check_alignment(address: int, dtype: np.dtype[Any]) -> None:
    if address % dtype.itemsize:
        raise InvalidArgument(f"address {address:#x} is not a multiple of {dtype.itemsize}, the size of one {dtype}")
