"""numpy arrays in page-locked memory, which a GPU can copy without the host's help."""

import math
import operator
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from onnx_gpu.device.arena import Block
from onnx_gpu.device.device import chosen_or_any_gpu, get_device
from onnx_gpu.device.host_arrays import array_over, owner_of
from onnx_gpu.device.tensor_checks import checked_dtype, checked_shape

# Below this, a feed goes with the run's one staged copy, which spares it a copy and a wait of its own.
MIN_DIRECT_FEED_BYTES = 1 << 20

# The addresses of the live arrays of that size. While there is none, a run does not look for one.
large_arrays: set[int] = set()


class _Pinned:
    def __init__(self, block: Block) -> None:
        self.block = block


def pinned_empty(shape: int | Sequence[int], dtype: DTypeLike, device_id: int | None = None) -> NDArray[Any]:
    """An uninitialised array in page-locked memory. Any GPU can use it.

    It comes from the cache of `device_id`, or by default of a GPU that is in use.
    """
    sizes = checked_shape(shape if isinstance(shape, Sequence) else [operator.index(shape)])
    element = checked_dtype(dtype)
    device = get_device(chosen_or_any_gpu(device_id))
    owner = _Pinned(device.allocate_pinned(math.prod(sizes) * element.itemsize))
    if owner.block.nbytes >= MIN_DIRECT_FEED_BYTES:
        large_arrays.add(owner.block.address)
        weakref.finalize(owner, large_arrays.discard, owner.block.address)
    return array_over(owner.block.address, sizes, element, owner)


def pinned_block(array: NDArray[Any]) -> Block | None:
    """The block behind an array from `pinned_empty`, or a view of one, if a single copy can move it."""
    owner = owner_of(array)
    return owner.block if isinstance(owner, _Pinned) and array.flags.c_contiguous else None


def is_direct_feed(value: object) -> bool:
    return type(value) is np.ndarray and value.nbytes >= MIN_DIRECT_FEED_BYTES and pinned_block(value) is not None
