"""Other libraries' arrays: where their memory lies, and the point on the device from which it may be used.

Nothing here makes the host wait. `what` names the array in errors, as in "input 'x'".
"""

import contextlib
import functools
import sys
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from onnx_gpu.device import dlpack, driver
from onnx_gpu.device.device import chosen_or_any_gpu, get_device
from onnx_gpu.device.raw_memory import array_over
from onnx_gpu.device.stream import LEGACY_STREAM, PER_THREAD_STREAM, Stream, Work, default_stream, work_on
from onnx_gpu.errors import InvalidArgument

BFLOAT16_TYPESTR = "<V2"  # the CUDA array interface has no name for it, and this is what PyTorch writes

# What producers raise for an array that they will not export.
_REFUSALS = (BufferError, RuntimeError, TypeError, ValueError)
# Their arrays are immutable, but their capsules do not say so.
_IMMUTABLE_PACKAGES = ("jax", "jaxlib")


@dataclass(frozen=True)
class GpuArray(dlpack.Contents):
    owner: object
    ready: Work  # follows all that the producer had queued

    @property
    def is_contiguous(self) -> bool:
        if self.strides is None or 0 in self.shape:
            return True
        dense = self.dtype.itemsize
        for size, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if size != 1 and stride != dense:
                return False
            dense *= size
        return True


def borrow(value: Any, what: str, device_id: int | None, stream: Stream | None) -> GpuArray | NDArray[Any] | None:
    """The memory of any library's array, or None if `value` is not one. A GPU other than `device_id` is an error."""
    if hasattr(value, "__dlpack__") and hasattr(value, "__dlpack_device__"):
        return borrow_by_dlpack(value, what, device_id, stream)
    return borrow_by_interface(value, what, device_id)


def borrow_by_dlpack(value: Any, what: str, device_id: int | None, stream: Stream | None) -> GpuArray | NDArray[Any]:
    """`value` may also be a bare capsule, whose memory is taken to have been written on the default stream."""
    try:
        if dlpack.is_capsule(value):
            contents = dlpack.read_capsule(value)
            gpu = _gpu_of(contents.device, what, device_id)
            return _on_host(contents, value) if gpu is None else _on_gpu(contents, value, default_stream(gpu), False)
        if getattr(value, "is_neg", bool)():  # PyTorch would export the memory without the sign
            raise BufferError("it is a negated view; call its resolve_neg()")
        gpu = _gpu_of(value.__dlpack_device__(), what, device_id)
        if gpu is None:
            capsule = _ask_for_capsule(value)
            return _on_host(dlpack.read_capsule(capsule), capsule)
        if stream is None or stream.ptr == PER_THREAD_STREAM:  # which PyTorch refuses
            stream = _arrival_stream(gpu)
        with _current_for_torch(value, gpu), get_device(gpu).current():  # a producer uses the current GPU's stream
            capsule = _ask_for_capsule(value, stream=stream.ptr or LEGACY_STREAM)
        is_immutable = type(value).__module__.partition(".")[0] in _IMMUTABLE_PACKAGES
        return _on_gpu(dlpack.read_capsule(capsule), capsule, stream, is_immutable)
    except _REFUSALS as error:
        raise InvalidArgument(f"{what}, a {type(value).__name__}, cannot be taken through DLPack: {error}") from error


def borrow_by_interface(value: Any, what: str, device_id: int | None) -> GpuArray | None:
    try:
        if (interface := getattr(value, "__cuda_array_interface__", None)) is None:
            return None
        (address, read_only), shape, strides = interface["data"], tuple(interface["shape"]), interface.get("strides")
        dtype = _interface_dtype(interface["typestr"])
        if interface.get("mask") is not None:
            raise BufferError("it has a mask")
    except (*_REFUSALS, KeyError) as error:
        raise InvalidArgument(
            f"{what}, a {type(value).__name__}, cannot be taken through __cuda_array_interface__: {error}"
        ) from error
    gpu = chosen_or_any_gpu(device_id) if 0 in shape else gpu_holding(address, what, device_id)
    # Before version 3 no stream could be named, and the default one is the likeliest.
    ready = work_on(Stream.from_pointer(interface["stream"], gpu) if interface.get("stream") else default_stream(gpu))
    device = dlpack.CUDA, gpu
    return GpuArray(address or 0, shape, strides and tuple(strides), dtype, device, bool(read_only), value, ready)


def gpu_holding(address: int, what: str, device_id: int | None) -> int:
    with get_device(chosen_or_any_gpu(device_id)).current():
        gpu = driver.find_memory(address)
    if gpu is None:
        raise InvalidArgument(f"{what} is at {address:#x}, which is not GPU memory")
    check_gpu(gpu, what, device_id)
    return gpu


def check_gpu(gpu: int, what: str, device_id: int | None) -> None:
    if device_id not in (None, gpu):
        raise InvalidArgument(f"{what} is on GPU {gpu}, but the session is on GPU {device_id}")


def _gpu_of(device: tuple[int, int], what: str, device_id: int | None) -> int | None:
    kind, number = map(int, device)
    if kind in (dlpack.CPU, dlpack.CUDA_HOST):
        return None
    if kind not in (dlpack.CUDA, dlpack.CUDA_MANAGED):
        raise BufferError(f"its device, of DLPack's type {kind}, is neither the CPU nor a CUDA GPU")
    check_gpu(number, what, device_id)
    return number


def _current_for_torch(value: Any, gpu: int) -> contextlib.AbstractContextManager[object]:
    """PyTorch exports only from its current GPU, which it may keep to itself while that has no context.

    Enter this first, so that PyTorch goes back to the GPU that it had, and not to one that we had selected.
    """
    torch: Any = sys.modules.get("torch")
    is_tensor = isinstance(value, getattr(torch, "Tensor", ()))
    return torch.cuda.device(gpu) if is_tensor else contextlib.nullcontext()


def _ask_for_capsule(value: Any, **arguments: int) -> object:
    try:
        return value.__dlpack__(**arguments, max_version=dlpack.VERSION)
    except TypeError:  # a producer from before DLPack 1.0
        return value.__dlpack__(**arguments)


def _on_host(found: dlpack.Contents, capsule: object) -> NDArray[Any]:
    if found.device[0] not in (dlpack.CPU, dlpack.CUDA_HOST):
        raise BufferError("its capsule is not on the device that it names")
    return array_over(
        found.address, found.shape, found.dtype, capsule, strides=found.strides, read_only=found.read_only
    )


def _on_gpu(found: dlpack.Contents, capsule: object, stream: Stream, is_immutable: bool) -> GpuArray:
    device, read_only = (dlpack.CUDA, stream.device_id), found.read_only or is_immutable
    return GpuArray(found.address, found.shape, found.strides, found.dtype, device, read_only, capsule, work_on(stream))


def _interface_dtype(typestr: str) -> np.dtype[Any]:
    is_bfloat16 = typestr == BFLOAT16_TYPESTR
    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16 if is_bfloat16 else typestr)
    if not (is_bfloat16 or (dtype.kind in "biufc" and dtype.isnative)):
        raise BufferError(f"its element type {typestr!r} is not supported")
    return dtype


@functools.cache
def _arrival_stream(device_id: int) -> Stream:
    """Holds nothing but waits for producers, so that no other work is held up behind them."""
    return Stream(device_id)
