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
from onnx_gpu.device.raw_memory import array_over, checked_dtype, checked_shape, owner_of

# Below this, a feed goes with the run's one staged copy, which spares it a copy and a wait of its own.
MIN_DIRECT_FEED_BYTES = 1 << 20

# The ids of the blocks of the live arrays of that size. While there is none, a run does not look for one.
large_arrays: set[int] = set()


def pinned_empty(shape: int | Sequence[int], dtype: DTypeLike, device_id: int | None = None) -> NDArray[Any]:
    """An uninitialised array in page-locked memory. Any GPU can use it.

    It comes from the cache of `device_id`, or by default of a GPU that is in use.
    """
    sizes = checked_shape(shape if isinstance(shape, Sequence) else [operator.index(shape)])
    element = checked_dtype(dtype)
    device = get_device(chosen_or_any_gpu(device_id))
    block = device.allocate_pinned(math.prod(sizes) * element.itemsize)
    if block.nbytes >= MIN_DIRECT_FEED_BYTES:
        large_arrays.add(id(block))
        weakref.finalize(block, large_arrays.discard, id(block))
    return array_over(block.address, sizes, element, block)


def pinned_block(array: NDArray[Any]) -> Block | None:
    """The block behind an array from `pinned_empty`, or a view of one, if a single copy can move it."""
    owner = owner_of(array)
    return owner if isinstance(owner, Block) and array.flags.c_contiguous else None


def is_direct_feed(value: object) -> bool:
    return type(value) is np.ndarray and value.nbytes >= MIN_DIRECT_FEED_BYTES and pinned_block(value) is not None
