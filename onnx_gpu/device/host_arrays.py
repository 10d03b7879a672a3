"""numpy arrays over memory that numpy did not allocate."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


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
