"""Copies weights, which are large enough for the order of the copying to matter."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_STRIP = 128


def row_major(array: NDArray[Any]) -> NDArray[Any]:
    """The array itself if it is so already."""
    if array.flags.c_contiguous:
        return array
    copy_into(copy := np.empty(array.shape, array.dtype), array)
    return copy


def copy_into(target: NDArray[Any], source: NDArray[Any]) -> None:
    """numpy transposes by whole rows, and so misses the cache at each element. Strips are up to four times as fast."""
    if source.ndim == 2 and len(source) > _STRIP // 4 and 0 < abs(source.strides[0]) < abs(source.strides[1]):
        for start in range(0, source.shape[1], _STRIP):
            target[:, start : start + _STRIP] = source[:, start : start + _STRIP]
    else:
        target[...] = source
