"""What the attributes of Cast and BitCast must satisfy."""

from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_gpu.ir.types import dtype_name, numpy_dtype, onnx_dtype


def is_float8(dtype: np.dtype[Any]) -> bool:
    """These are the types that `saturate` concerns."""
    return dtype.name.startswith("float8")


def check_round_mode(round_mode: str) -> None:
    if round_mode not in ("up", "nearest", "down"):
        raise ValueError(f"round_mode cannot be {round_mode!r}")


def bit_cast_target(source: np.dtype[Any], to: int) -> np.dtype[Any]:
    target = numpy_dtype(to)
    if ir.DataType(onnx_dtype(source)).bitwidth != ir.DataType(to).bitwidth:
        raise ValueError(f"{dtype_name(source)} and {dtype_name(target)} differ in width")
    return target
