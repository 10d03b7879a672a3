"""Reading the inputs whose values the host knows."""

from typing import Any, TypeAlias

from numpy.typing import NDArray

HostArray: TypeAlias = NDArray[Any]


def listed(values: HostArray) -> list[Any]:
    """The elements as Python numbers and symbolic sizes."""
    return [value.item() if hasattr(value, "item") else value for value in values.reshape(-1).tolist()]


def listed_or_none(values: HostArray | None) -> list[Any] | None:
    return None if values is None else listed(values)


def only_element(values: HostArray, name: str) -> Any:
    if values.size != 1:
        raise ValueError(f"{name} must have one element, not {values.size}")
    return listed(values)[0]
