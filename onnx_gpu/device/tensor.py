"""Tensors in GPU memory."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from onnx_gpu.device import driver, transfer
from onnx_gpu.device.arena import Block
from onnx_gpu.device.device import get_device
from onnx_gpu.device.stream import Stream, Work
from onnx_gpu.errors import InvalidArgument


class DeviceTensor:
    """A contiguous, row-major tensor on a GPU. Make one with `from_numpy`, `empty` or `from_pointer`.

    It remembers the work that wrote it, so a run or a host read on any stream is ordered after that work.
    """

    __slots__ = ("__weakref__", "_block", "_device_id", "_dtype", "_offset", "_shape")
    _block: Block
    _offset: int
    _device_id: int
    _shape: tuple[int, ...]
    _dtype: np.dtype[Any]

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("make a DeviceTensor with DeviceTensor.from_numpy, .empty or .from_pointer")

    @classmethod
    def _over(
        cls, block: Block, shape: tuple[int, ...], dtype: np.dtype[Any], device_id: int, offset: int = 0
    ) -> DeviceTensor:
        tensor = cls.__new__(cls)
        tensor._block, tensor._offset, tensor._device_id = block, offset, device_id
        tensor._shape, tensor._dtype = shape, dtype
        return tensor

    @classmethod
    def empty(cls, shape: Sequence[int], dtype: DTypeLike, device_id: int = 0) -> DeviceTensor:
        """An uninitialised tensor from the device's arena."""
        shape, dtype = _checked_shape(shape), _checked_dtype(dtype)
        return cls._over(get_device(device_id).allocate(math.prod(shape) * dtype.itemsize), shape, dtype, device_id)

    @classmethod
    def from_numpy(
        cls, array: ArrayLike, device_id: int | None = None, *, stream: Stream | None = None
    ) -> DeviceTensor:
        """Copy an array to a GPU: by default the stream's, or else GPU 0. With a stream, the host does not wait."""
        if device_id is None:
            device_id = stream.device_id if stream else 0
        if stream and stream.device_id != device_id:
            raise InvalidArgument(f"the stream is on GPU {stream.device_id}, but GPU {device_id} was asked for")
        array = np.asarray(array)
        tensor = cls.empty(array.shape, array.dtype, device_id)
        work = transfer.upload(tensor.ptr, array.astype(tensor.dtype, copy=False), stream or _copy_stream(device_id))
        tensor._block.mark_written(work)
        if stream is None:
            work.wait()
        return tensor

    @classmethod
    def from_pointer(
        cls, ptr: int, shape: Sequence[int], dtype: DTypeLike, device_id: int = 0, *, owner: object = None
    ) -> DeviceTensor:
        """Wrap device memory without copying it. `owner` is kept alive for as long as the memory may be read.

        Whatever writes the memory must have finished, or be queued on the stream that the run is given.
        """
        shape, dtype = _checked_shape(shape), _checked_dtype(dtype)
        _check_alignment(ptr, dtype)
        get_device(device_id)
        return cls._over(Block(ptr, math.prod(shape) * dtype.itemsize, owner), shape, dtype, device_id)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self._shape) * self._dtype.itemsize

    @property
    def ptr(self) -> int:
        """The device address of the first element."""
        return self._block.address + self._offset

    @property
    def device_id(self) -> int:
        return self._device_id

    def view(self, shape: Sequence[int], dtype: DTypeLike | None = None, *, byte_offset: int = 0) -> DeviceTensor:
        """Part or all of the same memory, under another shape or element type."""
        shape, dtype = _checked_shape(shape), self._dtype if dtype is None else _checked_dtype(dtype)
        end = byte_offset + math.prod(shape) * dtype.itemsize
        if byte_offset < 0 or end > self.nbytes:
            raise InvalidArgument(f"a view of bytes {byte_offset} to {end} does not fit a tensor of {self.nbytes}")
        _check_alignment(self.ptr + byte_offset, dtype)
        return self._over(self._block, shape, dtype, self._device_id, self._offset + byte_offset)

    def numpy(self, *, stream: Stream | None = None) -> NDArray[Any]:
        """Wait for the run that writes this tensor, and for `stream`; raise any error it met; and return a copy."""
        if self._block.last_write:
            self._block.last_write.wait()
        array = np.empty(self._shape, self._dtype)
        transfer.download(array, self.ptr, stream or _copy_stream(self._device_id))
        return array

    def copy(self, *, stream: Stream | None = None) -> DeviceTensor:
        """A copy on the same GPU. With a stream, the host does not wait."""
        target = self.empty(self._shape, self._dtype, self._device_id)
        self._copy_to(target, stream)
        return target

    def _copy_to(self, target: DeviceTensor, stream: Stream | None) -> None:
        queue = stream or _copy_stream(self._device_id)
        source_write = self._block.last_write
        if source_write:
            source_write.order_before(queue)
        target._block.order_after_uses(queue)
        if self.nbytes:
            with get_device(self._device_id).current():
                driver.copy_within_device(target.ptr, self.ptr, self.nbytes, queue.ptr)
        owners = [block.owner for block in (self._block, target._block) if block.owner is not None]
        work = Work(queue, keep_alive=owners or None, follows=[source_write])
        self._block.mark_used(work)
        target._block.mark_written(work)
        if stream is None:
            work.wait()

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("a DeviceTensor is never copied to the host implicitly; call its numpy()")

    def __reduce__(self) -> NoReturn:
        raise TypeError("a DeviceTensor cannot be pickled; call its numpy() or copy()")

    def __repr__(self) -> str:
        return f"DeviceTensor(shape={self._shape}, dtype={self._dtype}, device_id={self._device_id})"


@functools.cache
def _copy_stream(device_id: int) -> Stream:
    return Stream(device_id)


def _checked_shape(shape: Sequence[int]) -> tuple[int, ...]:
    sizes = tuple(map(operator.index, shape))
    if any(size < 0 for size in sizes):
        raise InvalidArgument(f"a shape cannot have negative sizes: {list(sizes)}")
    return sizes


def _checked_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    checked = np.dtype(dtype)
    if checked.kind in "OSUT":
        raise InvalidArgument(f"a DeviceTensor holds numbers or booleans, not {checked}")
    return checked if checked.isnative else checked.newbyteorder("=")


def _check_alignment(address: int, dtype: np.dtype[Any]) -> None:
    if address % dtype.itemsize:
        raise InvalidArgument(f"address {address:#x} is not a multiple of {dtype.itemsize}, the size of one {dtype}")
