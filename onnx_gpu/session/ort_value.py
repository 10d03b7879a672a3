"""`OrtValue` and `OrtDevice`: onnxruntime's names for a value on the host or a GPU, and for where it is."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike, NDArray

from onnx_gpu.device import dlpack, foreign
from onnx_gpu.device.raw_memory import checked_shape
from onnx_gpu.device.stream import default_stream
from onnx_gpu.device.tensor import DeviceTensor, block_of, overwrite, tensor_sharing
from onnx_gpu.errors import InvalidArgument
from onnx_gpu.ir.types import STRING, dtype_name, numpy_dtype, onnx_dtype

ElementType: TypeAlias = DTypeLike | int  # numpy's, or a `TensorProto.DataType`

_NVIDIA = 0x10DE


@dataclass(frozen=True, repr=False)
class OrtDevice:
    """The CPU or one GPU. Make one with `make`."""

    _gpu: int | None

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        return OrtDevice(gpu_named(ort_device_name, device_id, vendor_id))

    def device_id(self) -> int:
        return self._gpu or 0

    def device_type(self) -> int:
        return 0 if self._gpu is None else 1  # onnxruntime's numbers

    def device_vendor_id(self) -> int:
        return 0 if self._gpu is None else _NVIDIA

    def device_mem_type(self) -> int:
        return 0

    def __repr__(self) -> str:
        return f"OrtDevice.make({'cpu' if self._gpu is None else 'cuda'!r}, {self.device_id()})"


class OrtValue:
    """A tensor on the host or a GPU, or any other result of a run.

    Its copies go through CUDA's default stream, as onnxruntime's do, so they follow what was queued there.
    """

    _value: Any

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("make an OrtValue with ortvalue_from_numpy, ortvalue_from_shape_and_type or from_dlpack")

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: NDArray[Any], /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """On the CPU it shares a contiguous array's memory. On a GPU it is a copy."""
        gpu, array = gpu_named(device_type, device_id, vendor_id), _checked_array(numpy_obj)
        array = np.asarray(array, element_dtype(array.dtype), order="C")
        return wrapped(array if gpu is None else DeviceTensor.from_numpy(array, gpu))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: NDArray[Any], /, onnx_element_type: int) -> OrtValue:
        """The array's memory as another type of the same width, such as uint16 as bfloat16."""
        array, dtype = _checked_array(data), memory_dtype(onnx_element_type)
        if array.dtype.hasobject or array.itemsize != dtype.itemsize:
            raise InvalidArgument(f"an array of {array.dtype} cannot be viewed as {dtype}")
        return wrapped(np.asarray(array, order="C").view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: ElementType,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        """An uninitialised tensor."""
        gpu, dtype = gpu_named(device_type, device_id, vendor_id), element_dtype(element_type)
        sizes = checked_shape(shape)
        return wrapped(np.empty(sizes, dtype) if gpu is None else DeviceTensor.empty(sizes, dtype, gpu))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        """Shares the memory of a contiguous array of any library, or of a DLPack capsule."""
        if not (hasattr(data, "__dlpack__") or dlpack.is_capsule(data)):
            raise TypeError(f"a {type(data).__name__} neither has __dlpack__ nor is an unused DLPack capsule")
        if isinstance(data, DeviceTensor):
            return wrapped(data)
        found = foreign.borrow_by_dlpack(data, "the array", None, None)
        if isinstance(found, foreign.GpuArray):
            return wrapped(tensor_sharing(found, "the array"))
        if not found.flags.c_contiguous:
            raise InvalidArgument("the array is not contiguous, so its memory cannot be shared")
        return wrapped(found)

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray | DeviceTensor)

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list) and not any(isinstance(item, dict) for item in self._value)

    def data_ptr(self) -> int:
        tensor = tensor_in(self)
        return tensor.ptr if isinstance(tensor, DeviceTensor) else int(tensor.ctypes.data)

    def device_name(self) -> str:
        return "cuda" if isinstance(tensor_in(self), DeviceTensor) else "cpu"

    def shape(self) -> list[int]:
        return list(tensor_in(self).shape)

    def data_type(self) -> str:
        """Such as `tensor(float)`. An empty sequence or map does not know its type, and raises."""
        return _type_name(self._value)

    def element_type(self) -> int:
        return onnx_dtype(tensor_in(self).dtype)

    def tensor_size_in_bytes(self) -> int:
        return tensor_in(self).nbytes

    def numpy(self) -> NDArray[Any]:
        """On the CPU, the same memory. From a GPU, a copy."""
        tensor = tensor_in(self)
        return (
            tensor.numpy(stream=default_stream(tensor.device_id)) if isinstance(tensor, DeviceTensor) else tensor[...]
        )

    def update_inplace(self, data: NDArray[Any] | OrtValue) -> None:
        """Copy as many elements of the same type into this tensor, whose address and shape stay. It waits."""
        if not isinstance(data, np.ndarray | OrtValue):
            raise TypeError(f"data must be a numpy array or an OrtValue, not a {type(data).__name__}")
        target, source = tensor_in(self), tensor_in(data)
        if source.dtype != target.dtype or source.nbytes != target.nbytes:
            raise InvalidArgument(
                f"a {target.dtype} tensor of shape {list(target.shape)} cannot be updated "
                f"from a {source.dtype} one of shape {list(source.shape)}"
            )
        if not is_writable(target):
            raise InvalidArgument("the tensor is read-only")
        if isinstance(target, DeviceTensor):
            overwrite(target, source, default_stream(target.device_id))
        else:
            target[...] = np.asarray(data).reshape(target.shape)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False and isinstance(self._value, DeviceTensor):
            raise ValueError("a tensor on a GPU cannot become a numpy array without a copy")
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        tensor = tensor_in(self)
        if isinstance(tensor, DeviceTensor):
            return tensor.__dlpack__(stream=stream, max_version=max_version, dl_device=dl_device, copy=copy)
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError(f"the tensor is on the CPU, and cannot be exported to DLPack's device {dl_device}")
        return dlpack.make_capsule(tensor.copy() if copy else tensor, (dlpack.CPU, 0), max_version, is_copy=bool(copy))

    def __dlpack_device__(self) -> tuple[int, int]:
        tensor = tensor_in(self)
        return tensor.__dlpack_device__() if isinstance(tensor, DeviceTensor) else (dlpack.CPU, 0)

    def __repr__(self) -> str:
        if not self.is_tensor():
            return f"OrtValue({type(self._value).__name__})"
        return f"OrtValue({self.data_type()}, shape={self.shape()}, device={self.device_name()!r})"


def wrapped(value: Any) -> OrtValue:
    ort_value = object.__new__(OrtValue)
    ort_value._value = value
    return ort_value


def unwrapped(value: Any) -> Any:
    return value._value if isinstance(value, OrtValue) else value


def tensor_in(ort_value: OrtValue | NDArray[Any]) -> NDArray[Any] | DeviceTensor:
    if not isinstance(value := unwrapped(ort_value), np.ndarray | DeviceTensor):
        held = "nothing" if value is None else f"a {type(value).__name__}"
        raise InvalidArgument(f"this OrtValue holds {held}, not a tensor")
    return value


def gpu_named(device_type: str, device_id: int, vendor_id: int = -1) -> int | None:
    """None for the CPU."""
    if device_type == "cuda" or (device_type == "gpu" and vendor_id in (-1, _NVIDIA)):
        return device_id
    if device_type != "cpu":
        raise InvalidArgument(f"the device type must be 'cpu' or 'cuda', not {device_type!r}")
    return None


def is_writable(tensor: NDArray[Any] | DeviceTensor) -> bool:
    return not block_of(tensor).read_only if isinstance(tensor, DeviceTensor) else tensor.flags.writeable


def element_dtype(element_type: ElementType) -> np.dtype[Any]:
    """The numpy type for numbers or booleans that ONNX has."""
    try:
        if element_type is None:  # which numpy would take for float64
            raise TypeError
        if isinstance(element_type, int | np.integer):
            dtype = numpy_dtype(int(element_type))
        else:
            dtype = numpy_dtype(onnx_dtype(np.dtype(element_type).newbyteorder("=")))
    except (TypeError, ValueError, KeyError):
        raise InvalidArgument(f"{element_type!r} is not a numpy type or number of an ONNX element type") from None
    if dtype == STRING:
        raise InvalidArgument("strings cannot be bound or held in an OrtValue; feed the array to run")
    return dtype


def memory_dtype(element_type: ElementType) -> np.dtype[Any]:
    """The same, for memory that was laid out for onnxruntime."""
    dtype = element_dtype(element_type)
    if ir.DataType(onnx_dtype(dtype)).bitwidth < 8:
        raise InvalidArgument(f"packed {dtype} is not supported; give an ml_dtypes array, which has a byte for each")
    return dtype


def _checked_array(value: object) -> NDArray[Any]:
    if not isinstance(value, np.ndarray):
        raise TypeError(f"a numpy array is wanted, not a {type(value).__name__}")
    return value


def _type_name(value: Any) -> str:
    if isinstance(value, np.ndarray | DeviceTensor):
        return f"tensor({dtype_name(value.dtype)})"
    if not value:
        raise InvalidArgument("this OrtValue is empty, and does not know its type; see the session's get_outputs()")
    if isinstance(value, list):
        return f"seq({_type_name(value[0])})"
    names = {str: "string", int: "int64", float: "float"}
    key, item = (names.get(type(each)) or dtype_name(np.asarray(each).dtype) for each in next(iter(value.items())))
    return f"map({key},tensor({item}))"
