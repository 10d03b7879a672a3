"""16-bit floats compute in float32."""

from collections.abc import Callable
from typing import Any, TypeVar

import ml_dtypes
import numpy as np

from onnx_gpu.providers.cpu.arrays import Array

_Function = TypeVar("_Function", bound=Callable[..., Any])

HALF_TYPES = (np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16))

_widening: set[Callable[..., Any]] = set()


def widens(function: _Function) -> _Function:
    """Mark an operator that is given its 16-bit float inputs as float32.

    The program widens constants once, and passes a marked operator's result on unrounded if its only reader is marked
    too, as a fused CUDA kernel does. So a norm spelled out in float16 neither overflows nor loses its small terms.
    """
    _widening.add(function)
    return function


def is_widening(function: Callable[..., Any]) -> bool:
    return function in _widening


def to_precision_of(dtype: np.dtype[Any], array: Array) -> Array:
    """A value with several readers, rounded so that all see one number. One that overflows keeps its size."""
    rounded = array.astype(dtype).astype(np.float32)
    np.copyto(rounded, array, where=np.isinf(rounded))
    return rounded


def widened(array: Array) -> Array:
    return array.astype(np.float32) if array.dtype in HALF_TYPES else array
