"""Reads and makes DLPack capsules. The structures and codes are those of `dlpack.h`, version 1.

No deleter here is written in Python, since one may be called from any thread, while an exception is being raised, or
after the interpreter has gone. numpy makes our capsules, and a producer's capsule is kept whole, so that its own
destructor lets the memory go.
"""

import ctypes
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
VERSION = (1, 1)  # the first with 8-bit floats
NO_STREAM = -1  # from a consumer that orders its work by itself

_READ_ONLY, _IS_COPIED = 1, 2
_PLAIN_NAME, _VERSIONED_NAME = b"dltensor", b"dltensor_versioned"

# Types under a byte wide are left out: DLPack packs them, and here each element takes a byte.
_TYPES_BY_CODE: dict[int, tuple[Any, ...]] = {
    0: (np.int8, np.int16, np.int32, np.int64),
    1: (np.uint8, np.uint16, np.uint32, np.uint64),
    2: (np.float16, np.float32, np.float64),
    4: (ml_dtypes.bfloat16,),
    5: (np.complex64, np.complex128),
    6: (np.bool_,),
    10: (ml_dtypes.float8_e4m3fn,),
    11: (ml_dtypes.float8_e4m3fnuz,),
    12: (ml_dtypes.float8_e5m2,),
    13: (ml_dtypes.float8_e5m2fnuz,),
    14: (ml_dtypes.float8_e8m0fnu,),
}
_CODES = {np.dtype(each): code for code, types in _TYPES_BY_CODE.items() for each in types}
_DTYPES = {(code, 8 * dtype.itemsize): dtype for dtype, code in _CODES.items()}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


# Prototypes of our own, since the attributes of `ctypes.pythonapi` are shared by the whole process.
_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(frozen=True)
class Contents:
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # in bytes; None for row-major
    dtype: np.dtype[Any]
    device: tuple[int, int]  # its type and number
    read_only: bool  # or a copy, so that the producer would never see a write


def is_capsule(value: object) -> bool:
    return bool(_is_named(ctypes.py_object(value), _VERSIONED_NAME) or _is_named(ctypes.py_object(value), _PLAIN_NAME))


def read_capsule(capsule: object) -> Contents:
    """The memory is valid for as long as the capsule is kept. Raises BufferError for what cannot be taken."""
    tensor, header = _structures_in(capsule)
    dtype = _DTYPES.get((tensor.code, tensor.bits))
    if dtype is None or tensor.lanes != 1:
        raise BufferError(
            f"DLPack's type {tensor.code} of {tensor.bits} bits and {tensor.lanes} lanes is not supported"
        )
    return Contents(
        address=(tensor.data or 0) + tensor.byte_offset,
        shape=tuple(tensor.shape[: tensor.ndim]),
        strides=tuple(step * dtype.itemsize for step in tensor.strides[: tensor.ndim]) if tensor.strides else None,
        dtype=dtype,
        device=(tensor.device_type, tensor.device_id),
        read_only=header is not None and bool(header.flags & (_READ_ONLY | _IS_COPIED)),
    )


def make_capsule(
    array: NDArray[Any], device: tuple[int, int], max_version: tuple[int, int] | None, *, is_copy: bool = False
) -> Any:
    """A capsule that keeps `array` alive, and says that its memory is on `device`."""
    if array.dtype not in _CODES:
        raise BufferError(f"{array.dtype} cannot be exported through DLPack")
    is_known_to_numpy = array.dtype.kind == "c"  # and too wide for an integer to stand in
    stand_in = array if is_known_to_numpy else array.view(f"u{array.itemsize}")
    capsule = stand_in.__dlpack__(max_version=max_version)
    tensor, header = _structures_in(capsule)
    tensor.device_type, tensor.device_id = device
    tensor.code = _CODES[array.dtype]
    if not array.size:
        tensor.data = None
    if header is not None and is_copy:
        header.flags |= _IS_COPIED
    return capsule


def _structures_in(capsule: object) -> tuple[_Tensor, _VersionedTensor | None]:
    wrapped = ctypes.py_object(capsule)
    if _is_named(wrapped, _PLAIN_NAME):
        return _Tensor.from_address(_address_in(wrapped, _PLAIN_NAME)), None
    if not _is_named(wrapped, _VERSIONED_NAME):
        raise BufferError(f"a {type(capsule).__name__} is no unused DLPack capsule")
    header = _VersionedTensor.from_address(_address_in(wrapped, _VERSIONED_NAME))
    if header.major != VERSION[0]:
        raise BufferError(f"DLPack {header.major}.{header.minor} is not supported")
    return header.tensor, header
