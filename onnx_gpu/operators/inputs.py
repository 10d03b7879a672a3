"""Reading an operator's inputs: their shapes, and the values of those that the host knows."""

from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from onnx_gpu.operators.sizes import Shape

HostArray: TypeAlias = NDArray[Any]  # of type `object` if it holds strings or symbolic sizes


class _Shaped(Protocol):
    @property
    def shape(self) -> Shape: ...


def shapes_of(*inputs: _Shaped | None) -> list[Shape | None]:
    """For the shared checks, which take None for an input that is absent."""
    return [None if each is None else each.shape for each in inputs]


def listed(values: HostArray) -> list[Any]:
    """The elements as Python values and symbolic sizes."""
    items: list[Any] = values.ravel().tolist()
    if values.dtype != object:
        return items
    return [item.item() if isinstance(item, np.generic) else item for item in items]


def listed_or_none(values: HostArray | None) -> list[Any] | None:
    return None if values is None else listed(values)


def only_element(values: HostArray | None, name: str, default: Any = None) -> Any:
    if values is None:
        return default
    if values.size != 1:
        raise ValueError(f"{name} must have one element, not {values.size}")
    return listed(values)[0]
