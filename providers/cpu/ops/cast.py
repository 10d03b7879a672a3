"""Operators that change the element type."""

import numpy as np

from onnx_gpu.ir.types import numpy_dtype
from onnx_gpu.operators.casts import bit_cast_target
from onnx_gpu.providers.cpu.arrays import Array
from onnx_gpu.providers.cpu.conversion import convert
from onnx_gpu.providers.cpu.registry import operators


@operators.register("Cast")
def cast(x: Array, *, to: int, saturate: int = 1, round_mode: str = "up") -> Array:
    return convert(x, numpy_dtype(to), saturate=bool(saturate), round_mode=round_mode)


@operators.register("CastLike")
def cast_like(x: Array, like: Array, *, saturate: int = 1, round_mode: str = "up") -> Array:
    return convert(x, like.dtype, saturate=bool(saturate), round_mode=round_mode)


@operators.register("BitCast")
def bit_cast(x: Array, *, to: int) -> Array:
    target = bit_cast_target(x.dtype, to)
    return x.view(np.uint8) != 0 if target == np.bool_ else x.view(target)
