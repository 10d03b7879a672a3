"""How each element type is stored on the device, and what it is computed in."""

import re
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from onnx_gpu.operators.sizes import Size

DType: TypeAlias = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)
UINT16: DType = np.dtype(np.uint16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT32: DType = np.dtype(np.uint32)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
FLOAT8E4M3: DType = np.dtype(ml_dtypes.float8_e4m3fn)
FLOAT8E8M0: DType = np.dtype(ml_dtypes.float8_e8m0fnu)

_COMPLEX: dict[DType, str] = {np.dtype(np.complex64): "Complex64", np.dtype(np.complex128): "Complex128"}

_NATIVE: dict[DType, str] = {
    BOOL: "bool",
    FLOAT32: "float",
    FLOAT64: "double",
    **{np.dtype(f"{sign}int{bits}"): f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **_COMPLEX,
}

_SMALL: dict[DType, tuple[str, DType]] = {
    FLOAT8E4M3: ("Float8E4M3FN", FLOAT32),
    np.dtype(ml_dtypes.float8_e4m3fnuz): ("Float8E4M3FNUZ", FLOAT32),
    np.dtype(ml_dtypes.float8_e5m2): ("Float8E5M2", FLOAT32),
    np.dtype(ml_dtypes.float8_e5m2fnuz): ("Float8E5M2FNUZ", FLOAT32),
    FLOAT8E8M0: ("Float8E8M0", FLOAT32),
    np.dtype(ml_dtypes.float6_e2m3fn): ("Float6E2M3", FLOAT32),
    np.dtype(ml_dtypes.float6_e3m2fn): ("Float6E3M2", FLOAT32),
    np.dtype(ml_dtypes.float4_e2m1fn): ("Float4E2M1", FLOAT32),
    np.dtype(ml_dtypes.int4): ("Int4", np.dtype(np.int8)),
    np.dtype(ml_dtypes.uint4): ("UInt4", UINT8),
    np.dtype(ml_dtypes.int2): ("Int2", np.dtype(np.int8)),
    np.dtype(ml_dtypes.uint2): ("UInt2", UINT8),
}

# Types that C++ has no arithmetic for: the struct that holds one, and the type that it widens to.
_NARROW: dict[DType, tuple[str, DType]] = {
    FLOAT16: ("Float16", FLOAT32),
    BFLOAT16: ("BFloat16", FLOAT32),
    **_SMALL,
}

_RARE_TYPE_NAME = re.compile("|".join([*_COMPLEX.values(), *(name for name, _ in _SMALL.values())]))


def is_supported(dtype: DType) -> bool:
    return dtype in _NATIVE or dtype in _NARROW


def is_complex(dtype: DType) -> bool:
    return dtype in _COMPLEX


def is_narrow(dtype: DType) -> bool:
    return dtype in _NARROW


def compute_type(dtype: DType) -> DType:
    return _NARROW[dtype][1] if dtype in _NARROW else dtype


def is_float(dtype: DType) -> bool:
    return compute_type(dtype).kind == "f"


def c_type(dtype: DType) -> str:
    return _NARROW[dtype][0] if dtype in _NARROW else _NATIVE[dtype]


def headers_for_types(code: str) -> list[str]:
    """What a kernel must include for the element types that it names. Most are spared compiling the rare ones."""
    return ["rare_types.cuh"] if _RARE_TYPE_NAME.search(code) else []


def nearest(number: float | np.generic, dtype: DType) -> np.generic:
    """A number in a narrow type. ml_dtypes goes by way of float32, so that step rounds to odd, as on the device."""
    value = np.asarray([number])
    if is_float(dtype) and value.dtype != FLOAT32:
        exact, value = value.astype(FLOAT64), value.astype(FLOAT32)
        value = ((value.view(UINT32) - (abs(value) > abs(exact))) | (value != exact)).view(FLOAT32)
    result: np.generic = value.astype(dtype)[0]
    return result


def lowest(dtype: DType) -> float | int:
    return -np.inf if is_float(dtype) else False if dtype == BOOL else int(_integer_limits(dtype).min)


def highest(dtype: DType) -> float | int:
    return np.inf if is_float(dtype) else True if dtype == BOOL else int(_integer_limits(dtype).max)


def _integer_limits(dtype: DType) -> Any:
    return ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]


def position_type(count: Size) -> DType:
    """A type that counts to `count`, and whose highest value is no position."""
    return INT32 if count < highest(INT32) else INT64
