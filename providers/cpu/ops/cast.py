"""Operators that change the element type."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx_gpu.operators.casts import bit_cast_target
from onnx_gpu.providers.cpu.arrays import Array
from onnx_gpu.providers.cpu.conversion import convert
from onnx_gpu.providers.cpu.registry import operators


@operators.register("Cast")
@operators.register("CastLike")
def cast(x: Array, *like: Array, saturate: int = 1, round_mode: str = "up", output_dtypes: Sequence[Any]) -> Array:
    return convert(x, output_dtypes[0], saturate=bool(saturate), round_mode=round_mode)


@operators.register("BitCast")
def bit_cast(x: Array, *, to: int) -> Array:
    target = bit_cast_target(x.dtype, to)
    return x.view(np.uint8) != 0 if target == np.bool_ else x.view(target)
