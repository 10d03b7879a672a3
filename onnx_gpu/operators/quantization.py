"""Which scale and zero point go with which element, and how codes narrower than a byte are laid out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx_gpu.graph.types import numpy_dtype
from onnx_gpu.operators.shapes import normalize_axis, same_size
from onnx_gpu.operators.sizes import Shape, Size, ceil_div


@dataclass(frozen=True)
class Granularity:
    """Without an `axis` there is one scale. Without a `block_size` there is one for each index along the axis."""

    axis: int | None = None
    block_size: int = 0


def granularity(
    x: Sequence[Size], scale: Sequence[Size], zero_point: Sequence[Size] | None, axis: int, block_size: int
) -> Granularity:
    is_single = len(scale) <= 1 and math.prod(scale) == 1
    if zero_point is not None and tuple(zero_point) != tuple(scale) and not (is_single and math.prod(zero_point) == 1):
        raise ValueError(f"the zero point must have the scale's shape {list(scale)}, not {list(zero_point)}")
    if block_size < 0:
        raise ValueError(f"block_size cannot be {block_size}")
    if is_single:
        return Granularity()
    axis = normalize_axis(axis, len(x))
    expected = (*x[:axis], ceil_div(x[axis], block_size), *x[axis + 1 :]) if block_size else (x[axis],)
    if tuple(scale) != expected:
        raise ValueError(f"the scale must have one element or shape {list(expected)}, not {list(scale)}")
    return Granularity(axis, block_size)


def division_dtype(scale: np.dtype[Any], precision: int, version: int) -> np.dtype[Any]:
    """The type in which QuantizeLinear divides. Opset 23 is the first to say, so earlier ones use float32."""
    if precision:
        return numpy_dtype(precision)
    if version >= 23 and scale.name in ("float16", "bfloat16"):
        return scale
    return np.dtype(np.float64 if scale == np.int32 else np.float32)


def matmul_parameter_shape(shape: Sequence[Size], operand: Sequence[Size], is_left: bool) -> Shape:
    """How a scale or zero point broadcasts to its operand: one for all, or for each row of A or column of B."""
    if math.prod(shape) == 1:
        return ()
    aligned = (shape[0], 1) if is_left and len(shape) == 1 else tuple(shape)
    inner, outer = (-1, -2) if is_left else (-2, -1)
    if not len(aligned) <= len(operand) >= 2 or aligned[outer] != operand[outer] or (1, *aligned)[inner] != 1:
        raise ValueError(f"shape {list(shape)} is not one value, or one for each {'row' if is_left else 'column'}")
    return aligned


@dataclass(frozen=True)
class Packing:
    """Each `group_size` codes are the digits of one number, lowest first, which takes `width` bits."""

    radix: int
    group_size: int

    @property
    def width(self) -> int:
        return int(self.radix**self.group_size - 1).bit_length()

    def word_count(self, codes: Size, word_bits: int) -> Size:
        return ceil_div(ceil_div(codes, self.group_size) * self.width, word_bits)


def packing(bits: int | None, radix: int | None, group_size: int | None) -> Packing:
    if bits is not None and radix is None and group_size is None:
        if not 1 <= bits <= 8:
            raise ValueError(f"bits must be from 1 to 8, not {bits}")
        return Packing(1 << bits, 1)
    if bits is not None or radix is None or group_size is None:
        raise ValueError("give either bits, or both radix and group_size")
    if not (2 <= radix <= 256 and 1 <= group_size < 63 and radix**group_size < 1 << 63):
        raise ValueError(f"{group_size} digits of radix {radix} do not make a group: it must fit an int64")
    return Packing(radix, group_size)


def nbits_block_count(
    shapes: Sequence[Sequence[Size] | None], zero_points_are_packed: bool, k: int, n: int, bits: int, block_size: int
) -> int:
    """Check MatMulNBits' inputs. All but A and the bias may be flattened, as older exporters left them."""
    a, b, scales, zero_points, group_indices, bias = shapes
    if bits not in (2, 4, 8) or block_size < 16 or block_size & (block_size - 1):
        raise ValueError("bits must be 2, 4 or 8, and block_size a power of two of at least 16")
    same_size(a[-1] if a else None, k, "A's last size and K")
    blocks = ceil_div(k, block_size)
    expected = [("bias", bias, n)]
    if b is not None and math.prod(b) != 0:  # empty weights stand for a projection that is left out
        zero_count = ceil_div(blocks * bits, 8) if zero_points_are_packed else blocks
        expected += [("B", b, n * blocks * block_size * bits // 8), ("scales", scales, n * blocks)]
        expected += [("zero_points", zero_points, n * zero_count)]
    for name, shape, count in expected:
        if shape is not None and math.prod(shape) != count:
            raise ValueError(f"{name} must have {count} elements, not {math.prod(shape)}")
    if group_indices is not None and math.prod(group_indices) not in (k, blocks * block_size):
        raise ValueError(f"g_idx must have {k} elements")
    return int(blocks)
