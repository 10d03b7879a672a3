"""GEMV: products of a few rows with large weights, as in decoding, by `gemv.cuh`. They run at memory's speed."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_gpu.operators.sizes import Size, ceil_div
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.fusion.kernels import Argument, Elements, Pointer, Results
from onnx_gpu.providers.cuda.target import STATIC_SHARED_BYTES, VECTOR_BYTES, WARP, Target
from onnx_gpu.providers.cuda.values.element_types import BFLOAT16, FLOAT16, FLOAT32
from onnx_gpu.providers.cuda.values.primitives import SLOW
from onnx_gpu.providers.cuda.values.scalars import Reduction
from onnx_gpu.providers.cuda.values.tensor import Tensor, fused_cost, in_buffer, lazy_ancestry

ROWS_AT_ONCE = 4

_MIN_WEIGHTS = 1 << 16  # with fewer, any kernel's time is that of its launch
_LINES = 8  # that a lane of `FloatWeights` loads at once

_WARPS_FOR_EACH_MULTIPROCESSOR = 32
_MIN_WARPS, _MAX_WARPS = 4, 16  # in a block

# Every tile computes x anew. While it waits for float weights, it has time for about a gated activation.
_COST_HIDDEN_BY_LOADS = 3 * SLOW


@dataclass(frozen=True)
class GemvTiling:
    """How a kernel that is built on `few_rows_gemm` reads its weights."""

    header: str
    function: str
    template_arguments: tuple[int, ...]  # after the rows and the warps
    arguments: tuple[Argument, ...]  # after k
    tile: int  # the columns of a block
    span: int  # the values of k that a warp takes at once
    free_cost: int  # of a formula for one row of x that is better computed by the kernel than stored first


def suits_gemv(rows: Size, weights: Tensor, builder: Builder) -> bool:
    """Whether `gemv` can take the weights, and should for that many rows."""
    if weights.dtype not in (FLOAT16, BFLOAT16, FLOAT32) or _lines_of(weights) is None:
        return False
    return weights.size >= _MIN_WEIGHTS and builder.guards.wrap(rows) <= ROWS_AT_ONCE


def gemv(x: Tensor, weights: Tensor, bias: Tensor | None, *, builder: Builder, nodes: Sequence[ir.Node]) -> Tensor:
    """[rows, k] times [k, n], plus a bias of [n]. The weights are read as they lie, so a library can share them."""
    lines = _lines_of(weights)
    assert lines is not None and weights.view is not None
    is_column_major, stride = lines
    n, width = int(weights.shape[1]), VECTOR_BYTES // weights.dtype.itemsize
    run, owned = (width, _LINES) if is_column_major else (_LINES, width)
    # Row-major tiles are from one sector of memory to one cache line wide: the widest that still fill the GPU.
    wave = builder.target.wave
    across = 2 if is_column_major else next((lanes for lanes in (8, 4) if n >= lanes * owned * wave), 2)
    tiling = GemvTiling(
        "gemv.cuh",
        "gemv",
        (int(is_column_major), across),
        (Pointer(weights), builder.guards.wrap(weights.view.offset), stride),
        tile=across * owned,
        span=WARP // across * run,
        free_cost=_COST_HIDDEN_BY_LOADS,
    )
    return few_rows_gemm(x, tiling, n, bias, builder=builder, nodes=nodes)


def few_rows_gemm(
    x: Tensor, tiling: GemvTiling, n: int, bias: Tensor | None, *, builder: Builder, nodes: Sequence[ir.Node]
) -> Tensor:
    """There is one kernel for a single row, and one for any other number."""
    k = int(x.shape[1])
    rows, at_once = (1, 1) if x.shape[0] <= 1 else (x.shape[0], ROWS_AT_ONCE)
    if not _is_cheap(x, tiling.free_cost // at_once):
        builder.materialize(x)
    result = builder.empty((1, x.shape[0], n), x.dtype)
    results = Results(result, lambda value, index: value + bias[index[2:]] if bias else value)
    tiles = int(ceil_div(n, tiling.tile))
    warps = _warp_count(tiling, tiles, k, at_once, builder.target)
    builder.launch(
        tiling.header,
        f"{tiling.function}<{', '.join(map(str, (at_once, warps, *tiling.template_arguments)))}>",
        [results, Elements(x), rows, n, k, *tiling.arguments],
        blocks=tiles * ceil_div(rows, at_once),
        threads=warps * WARP,
        nodes=nodes,
    )
    return in_buffer(builder.store(result).buffer, result.shape[1:])


def _lines_of(weights: Tensor) -> tuple[bool, int] | None:
    """Whether a weight is column-major, and the stride of its lines, if all of them can be read 16 bytes at a time."""
    view = weights.view
    if view is None or view.buffer.kind != "weight" or weights.rank != 2:
        return None
    is_column_major = view.strides[0] == 1
    inner = 0 if is_column_major else 1
    stride, width = view.strides[1 - inner], VECTOR_BYTES // weights.dtype.itemsize
    if view.strides[inner] != 1 or not isinstance(stride, int) or not isinstance(weights.size, int):
        return None
    is_aligned = all(
        isinstance(size, int) and size % width == 0 for size in (view.offset, stride, weights.shape[inner])
    )
    return (is_column_major, stride) if is_aligned else None


def _is_cheap(x: Tensor, limit: int) -> bool:
    ancestry = lazy_ancestry(x)
    reduces = any(tensor.formula and isinstance(tensor.formula.body, Reduction) for tensor in ancestry)
    return not reduces and fused_cost(ancestry) <= limit


def _warp_count(tiling: GemvTiling, tiles: int, k: int, rows: int, target: Target) -> int:
    """Few tiles need many warps each to keep memory busy. The warps get equal shares of the spans, as far as may be."""
    shared_bytes = FLOAT32.itemsize * rows * (tiling.span + tiling.span // 8 + tiling.tile)  # of one warp
    wanted = min(
        max(_WARPS_FOR_EACH_MULTIPROCESSOR * target.wave // tiles, _MIN_WARPS),
        _MAX_WARPS,
        STATIC_SHARED_BYTES // shared_bytes,
    )
    spans = ceil_div(k, tiling.span)
    return int(max(ceil_div(spans, ceil_div(spans, wanted)), ceil_div(tiling.tile, WARP)))
