"""Tensors in GPU memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from onnx_gpu.device import dlpack, driver, foreign, health, transfer
from onnx_gpu.device.arena import Block
from onnx_gpu.device.device import get_device
from onnx_gpu.device.stream import LEGACY_STREAM, Fence, Stream, Work, default_stream
from onnx_gpu.device.strided_copy import copy_strided
from onnx_gpu.device.tensor_checks import check_alignment, checked_dtype, checked_shape
from onnx_gpu.errors import InvalidArgument
from onnx_gpu.ir.python_values import to_inferred_array


class DeviceTensor:
    """A contiguous, row-major tensor on a GPU. Make one with `empty`, or one of the `from_` methods.

    It remembers the work that wrote it, so a run or a host read on any stream is ordered after that work.
    """

    __slots__ = ("__weakref__", "_block", "_device_id", "_dtype", "_ptr", "_shape")
    _block: Block
    _ptr: int
    _device_id: int
    _shape: tuple[int, ...]
    _dtype: np.dtype[Any]

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("make a DeviceTensor with DeviceTensor.from_numpy, .from_dlpack, .from_pointer or .empty")

    @classmethod
    def _over(
        cls, block: Block, shape: tuple[int, ...], dtype: np.dtype[Any], device_id: int, offset: int = 0
    ) -> DeviceTensor:
        tensor = cls.__new__(cls)
        tensor._block, tensor._ptr, tensor._device_id = block, block.address + offset, device_id
        tensor._shape, tensor._dtype = shape, dtype
        return tensor

    @classmethod
    def empty(cls, shape: Sequence[int], dtype: DTypeLike, device_id: int = 0) -> DeviceTensor:
        """An uninitialised tensor from the device's arena."""
        shape, dtype = checked_shape(shape), checked_dtype(dtype)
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
        try:
            array = to_inferred_array(array)
        except ValueError as error:
            raise InvalidArgument(f"the values form no tensor: {error}") from error
        tensor = cls.empty(array.shape, array.dtype, device_id)
        upload = transfer.upload if stream else transfer.upload_and_wait
        work = upload(tensor.ptr, array.astype(tensor.dtype, copy=False), stream or _copy_stream(device_id))
        tensor._block.mark_written(work)
        return tensor

    @classmethod
    def from_pointer(
        cls, ptr: int, shape: Sequence[int], dtype: DTypeLike, device_id: int = 0, *, owner: object = None
    ) -> DeviceTensor:
        """Wrap device memory without copying it. `owner` is kept alive for as long as the memory may be read.

        Whatever writes the memory must have finished, or be queued on the stream that the run is given.
        """
        shape, dtype = checked_shape(shape), checked_dtype(dtype)
        check_alignment(ptr, dtype)
        get_device(device_id)
        return cls._over(Block(ptr, math.prod(shape) * dtype.itemsize, owner), shape, dtype, device_id)

    @classmethod
    def from_dlpack(cls, array: object, /) -> DeviceTensor:
        """Share a contiguous GPU array's memory. Its uses follow the work that its library has queued until now."""
        if isinstance(array, DeviceTensor):
            return array
        if not (hasattr(array, "__dlpack__") or dlpack.is_capsule(array)):
            raise TypeError(f"a {type(array).__name__} neither has __dlpack__ nor is an unused DLPack capsule")
        found = foreign.borrow_by_dlpack(array, "the array", None, None)
        if not isinstance(found, foreign.GpuArray):
            raise InvalidArgument("the array is on the host; copy it with DeviceTensor.from_numpy")
        return cls._sharing(found, "the array")

    @classmethod
    def from_cuda_array_interface(cls, array: object, /) -> DeviceTensor:
        """As `from_dlpack`, for an array that has `__cuda_array_interface__`."""
        if isinstance(array, DeviceTensor):
            return array
        if (found := foreign.borrow_by_interface(array, "the array", None)) is None:
            raise TypeError(f"a {type(array).__name__} has no __cuda_array_interface__")
        return cls._sharing(found, "the array")

    @classmethod
    def _sharing(cls, array: foreign.GpuArray, what: str) -> DeviceTensor:
        if not array.is_contiguous:
            raise InvalidArgument(
                f"{what} is not contiguous (shape {list(array.shape)}, strides of {list(array.strides or ())} bytes), "
                "so its memory cannot be shared"
            )
        shape = checked_shape(array.shape)
        check_alignment(array.address, array.dtype)
        block = Block(array.address, math.prod(shape) * array.dtype.itemsize, array.owner, array.read_only)
        block.mark_written(array.ready)
        return cls._over(block, shape, array.dtype, array.device_id)

    @classmethod
    def _copy_of_strided(cls, array: foreign.GpuArray, what: str, stream: Stream | None) -> DeviceTensor:
        assert array.strides is not None
        if math.gcd(array.address, *array.strides) % array.dtype.itemsize:
            raise InvalidArgument(f"{what} has elements at addresses that are no multiple of their size")
        tensor, queue = cls.empty(array.shape, array.dtype, array.device_id), stream or _copy_stream(array.device_id)
        array.ready.order_before(queue)
        copy_strided(tensor.ptr, array.address, array.shape, array.strides, array.dtype.itemsize, queue)
        work = Work(queue, keep_alive=array.owner)
        tensor._block.mark_written(work)
        if stream is None:
            work.wait()
        return tensor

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
        return self._ptr

    @property
    def device_id(self) -> int:
        return self._device_id

    def view(self, shape: Sequence[int], dtype: DTypeLike | None = None, *, byte_offset: int = 0) -> DeviceTensor:
        """Part or all of the same memory, under another shape or element type."""
        shape, dtype = checked_shape(shape), self._dtype if dtype is None else checked_dtype(dtype)
        end = byte_offset + math.prod(shape) * dtype.itemsize
        if byte_offset < 0 or end > self.nbytes:
            raise InvalidArgument(f"a view of bytes {byte_offset} to {end} does not fit a tensor of {self.nbytes}")
        check_alignment(self.ptr + byte_offset, dtype)
        return self._over(self._block, shape, dtype, self._device_id, self._ptr - self._block.address + byte_offset)

    def numpy(self, *, stream: Stream | None = None, out: NDArray[Any] | None = None) -> NDArray[Any]:
        """Wait for the run that writes this tensor, and for `stream`; raise any error it met; and return a copy.

        The copy is `out`, if that is given. One from `pinned_empty` is filled by the GPU itself.
        """
        if out is not None and not (
            isinstance(out, np.ndarray)
            and (out.shape, out.dtype) == (self._shape, self._dtype)
            and out.flags.c_contiguous
            and out.flags.writeable
        ):
            raise InvalidArgument(
                f"out must be a contiguous, writable {self._dtype} array of shape {list(self._shape)}"
            )
        if self._block.last_write:
            self._block.last_write.wait()
        array = np.empty(self._shape, self._dtype) if out is None else out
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
        work = Work(queue, keep_alive=owners or None, follows=[source_write] if source_write else [])
        self._block.mark_used(work)
        target._block.mark_written(work)
        if stream is None:
            work.wait()

    def _overwrite(self, source: NDArray[Any] | DeviceTensor, stream: Stream) -> None:
        """With as many bytes from anywhere, after the work on `stream`. It waits."""
        if isinstance(source, DeviceTensor) and source.device_id == self._device_id:
            is_overlapping = abs(source.ptr - self.ptr) < self.nbytes
            (source.copy(stream=stream) if is_overlapping else source)._copy_to(self, stream)
            assert self._block.last_write is not None
            self._block.last_write.wait()
        else:
            array = source.numpy() if isinstance(source, DeviceTensor) else source
            self._block.order_after_uses(stream)
            self._block.mark_written(transfer.upload_and_wait(self.ptr, array, stream))

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """The consumer's `stream` is ordered after the work that uses this tensor. The host does not wait."""
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError(
                f"the tensor is on GPU {self._device_id}, not on DLPack's device {dl_device}; see numpy()"
            )
        if stream is not None and (not isinstance(stream, int) or stream < dlpack.NO_STREAM):
            raise TypeError(f"stream must be the address of a CUDA stream, -1 or None, not {stream!r}")
        health.check(self._device_id)
        if (write := self._block.last_write) and write.may_fail and write.fence.done:
            write.wait()
        tensor = self.copy() if copy else self
        block = tensor._block
        capsule = dlpack.make_device_capsule(
            tensor.ptr,
            self._shape,
            self._dtype,
            self._device_id,
            tensor,
            max_version,
            read_only=block.read_only,
            is_copy=bool(copy),
        )
        consumer = stream or LEGACY_STREAM
        if consumer != dlpack.NO_STREAM:
            block.order_after_uses(Stream.from_pointer(consumer, self._device_id))
        # Any stream but the default one may have been destroyed by the time the consumer lets go.
        block.mark_lent(_default_stream_fencer(self._device_id) if consumer == LEGACY_STREAM else None)
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._device_id

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Waits for the work that uses this tensor, since not every consumer heeds the stream that could be named."""
        is_bfloat16 = self._dtype == ml_dtypes.bfloat16
        if not (is_bfloat16 or issubclass(self._dtype.type, np.number | np.bool_)):
            raise AttributeError(f"__cuda_array_interface__ has no name for {self._dtype}")
        health.check(self._device_id)
        if self._block.last_write:
            self._block.last_write.wait()
        for fence in list(self._block.last_uses.values()):
            fence.wait()
        self._block.mark_lent(None)
        return {
            "version": 3,
            "shape": self._shape,
            "typestr": foreign.BFLOAT16_TYPESTR if is_bfloat16 else self._dtype.str,
            "data": (self.ptr if self.nbytes else 0, self._block.read_only),
            "strides": None,
            "stream": None,
        }

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("a DeviceTensor is never copied to the host implicitly; call its numpy()")

    def __reduce__(self) -> NoReturn:
        raise TypeError("a DeviceTensor cannot be pickled; call its numpy() or copy()")

    def __repr__(self) -> str:
        return f"DeviceTensor(shape={self._shape}, dtype={self._dtype}, device_id={self._device_id})"


@functools.cache
def _copy_stream(device_id: int) -> Stream:
    return Stream(device_id)


@functools.cache
def _default_stream_fencer(device_id: int) -> Callable[[], Fence]:
    return functools.partial(Fence, default_stream(device_id), timing=False)
