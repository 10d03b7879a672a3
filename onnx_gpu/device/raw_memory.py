"""Memory that numpy did not allocate: checks on what a caller says of it, and numpy arrays over it."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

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


class _Memory:
    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__, self.owner = interface, owner


def array_over(
    address: int,
    shape: Sequence[int],
    dtype: np.dtype[Any],
    owner: object = None,
    *,
    strides: Sequence[int] | None = None,
    read_only: bool = False,
) -> NDArray[Any]:
    """The array and its views keep `owner` alive. `strides` are in bytes. Nothing at the address is read."""
    if 0 in shape:  # the address may be null
        return np.empty(shape, dtype)
    interface = {
        "version": 3,
        "data": (address, read_only),
        "shape": tuple(shape),
        "strides": None if strides is None else tuple(strides),
        "typestr": f"|V{dtype.itemsize}",  # the types of ml_dtypes have no name in this protocol
    }
    return np.asarray(_Memory(interface, owner)).view(dtype)


def owner_of(array: NDArray[Any]) -> object:
    """What `array_over` was given for this array, or for the one that it views. None for any other."""
    base: object = array.base
    while isinstance(base, np.ndarray):
        base = base.base
    return base.owner if isinstance(base, _Memory) else None
