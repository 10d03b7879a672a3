"""How `attention.cuh` divides a problem among blocks and warps, within a card's registers and shared memory."""

import dataclasses
from dataclasses import dataclass

from onnx_gpu.operators.sizes import Size, ceil_div
from onnx_gpu.providers.cuda.sizes.polynomial import example_of
from onnx_gpu.providers.cuda.target import VECTOR_BYTES, Target
from onnx_gpu.providers.cuda.values.element_types import FLOAT32, DType, c_type

_FRAGMENT = 16  # rows, keys and columns all come in multiples of it
_RECORD_PADDING = 8
_WARPS = 4

# A card that grants a block more is better used by two such blocks.
_MAX_SHARED_BYTES = 99 << 10

# For each multiprocessor: up to this many rows, blocks of 64 would leave over half of the card idle.
_FEW_ROWS = 32
# From this many, even blocks of 128 are two for each.
_MANY_ROWS = 256


@dataclass(frozen=True)
class Tiling:
    """`AttentionTiling` in the header explains the fields, and checks `shared_bytes` against its own layout."""

    on_tensor_cores: bool
    dtype: DType
    head_size: int
    value_size: int
    row_warps: int
    key_warps: int
    warp_rows: int
    warp_keys: int
    stages: int

    @property
    def rows(self) -> int:
        return self.row_warps * self.warp_rows

    @property
    def keys(self) -> int:
        return self.key_warps * self.warp_keys

    @property
    def threads(self) -> int:
        return 32 * self.row_warps * self.key_warps

    @property
    def record_size(self) -> int:
        """The floats that hold one row's result over some of its keys."""
        return _padded(self.value_size) + _RECORD_PADDING

    @property
    def shared_bytes(self) -> int:
        key, value = (_padded(size) * self.dtype.itemsize + VECTOR_BYTES for size in (self.head_size, self.value_size))
        tiles = self.rows * key + self.stages * self.keys * (key + value)
        return max(tiles, self.key_warps * self.rows * self.record_size * FLOAT32.itemsize)

    @property
    def c_type(self) -> str:
        products = "TensorCoreProducts" if self.on_tensor_cores else "StrictProducts"
        sizes = self.head_size, self.value_size, self.row_warps, self.key_warps, self.warp_rows, self.warp_keys
        arguments = products, c_type(self.dtype), *sizes, self.stages, self.shared_bytes
        return f"AttentionTiling<{', '.join(map(str, arguments))}>"


def choose_tiling(
    dtype: DType, head_size: int, value_size: int, problems: Size, rows: Size, *, is_decoding: bool, target: Target
) -> Tiling:
    """For `problems` key heads in all, each with `rows` queries. Unless it `is_decoding`, this records one guard."""
    on_tensor_cores = target.uses_tensor_cores(dtype)
    if is_decoding or problems * rows <= _FEW_ROWS * target.wave:
        warps, warp_rows, warp_keys = (1, _WARPS), _FRAGMENT, 32 if on_tensor_cores else 16
    else:
        # Twice the rows halve the reads of shared memory. Either serves any size well, so it is not worth a guard.
        is_large = example_of(problems * rows) >= _MANY_ROWS * target.wave and example_of(rows) > 96
        warp_rows = _FRAGMENT * (2 if is_large and max(head_size, value_size) <= 64 else 1)
        has_spare_registers = on_tensor_cores and dtype != FLOAT32 and value_size <= 128
        warps, warp_keys = (_WARPS, 1), 64 if has_spare_registers else 32
    stages = 2 if target.has_async_copies else 1
    tiling = Tiling(on_tensor_cores, dtype, head_size, value_size, *warps, warp_rows, warp_keys, stages)
    while tiling.shared_bytes > min(target.shared_bytes, _MAX_SHARED_BYTES):
        tiling = _smaller(tiling)
    return tiling


def _smaller(tiling: Tiling) -> Tiling:
    if tiling.warp_keys > _FRAGMENT:
        return dataclasses.replace(tiling, warp_keys=tiling.warp_keys // 2)
    if tiling.stages > 1:
        return dataclasses.replace(tiling, stages=1)
    return dataclasses.replace(tiling, row_warps=ceil_div(tiling.row_warps, 2), key_warps=ceil_div(tiling.key_warps, 2))


def _padded(size: int) -> int:
    return -(-size // _FRAGMENT) * _FRAGMENT
