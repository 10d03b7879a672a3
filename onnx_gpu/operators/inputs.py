"""Reading an operator's arguments: its inputs' shapes, the values that the host knows, and a choice among names."""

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


def one_of(name: str, value: str, *choices: str) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return value
