"""How each element type is stored on the device, and what it is computed in."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

_NATIVE: dict[DType, str] = {
    BOOL: "bool",
    FLOAT32: "float",
    FLOAT64: "double",
    **{np.dtype(f"{sign}int{bits}"): f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}

# Types that C++ has no arithmetic for: the struct in `element_types.cuh`, and the type that it widens to.
_NARROW: dict[DType, tuple[str, DType]] = {
    FLOAT16: ("Float16", FLOAT32),
    BFLOAT16: ("BFloat16", FLOAT32),
}


def is_supported(dtype: DType) -> bool:
    return dtype in _NATIVE or dtype in _NARROW


def is_narrow(dtype: DType) -> bool:
    return dtype in _NARROW


def compute_type(dtype: DType) -> DType:
    return _NARROW[dtype][1] if dtype in _NARROW else dtype


def is_float(dtype: DType) -> bool:
    return compute_type(dtype).kind == "f"


def c_type(dtype: DType) -> str:
    return _NARROW[dtype][0] if dtype in _NARROW else _NATIVE[dtype]


def lowest(dtype: DType) -> float | int:
    return -np.inf if is_float(dtype) else False if dtype == BOOL else int(np.iinfo(compute_type(dtype)).min)


def highest(dtype: DType) -> float | int:
    return np.inf if is_float(dtype) else True if dtype == BOOL else int(np.iinfo(compute_type(dtype)).max)
