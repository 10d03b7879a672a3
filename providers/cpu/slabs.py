"""Memory for rearranged weights, cut from large slabs.

numpy asks for huge pages only for arrays of 4 MB or more, and most weights are smaller. Faulting their small pages in
would take longer than the rest of loading a model.
"""

import weakref

import numpy as np

from onnx_gpu._util import lock_that_forks_wait_for
from onnx_gpu.providers.cpu.arrays import Array

_SLAB_BYTES = 64 << 20  # what is never written takes no memory
_CACHE_LINE_BYTES = 64

_lock = lock_that_forks_wait_for()
_latest: weakref.ref[Array] | None = None  # weak, so that a slab goes with the last array in it
_used_bytes = 0


def lasting_copy(array: Array) -> Array:
    """A contiguous copy that starts on a cache line, so that no load of a whole vector straddles two."""
    copy = _allocate(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _allocate(count: int) -> Array:
    global _latest, _used_bytes
    with _lock:
        slab = _latest() if _latest else None
        if slab is None or _used_bytes + _CACHE_LINE_BYTES + count > len(slab):
            slab = np.empty(max(_SLAB_BYTES, _CACHE_LINE_BYTES + count), np.uint8)
            _latest, _used_bytes = weakref.ref(slab), 0
        start = _used_bytes + -(slab.ctypes.data + _used_bytes) % _CACHE_LINE_BYTES
        _used_bytes = start + count
        return slab[start:_used_bytes]
