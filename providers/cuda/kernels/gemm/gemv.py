"""GEMV: products of a few rows with large weights, as in decoding, by `gemv.cuh`. They run at memory's speed."""

from dataclasses import dataclass

from onnx_gpu.operators.sizes import ceil_div
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.fusion.kernels import Argument, Elements, Pointer
from onnx_gpu.providers.cuda.kernels.candidates import Candidate
from onnx_gpu.providers.cuda.kernels.gemm.problem import Gemm
from onnx_gpu.providers.cuda.sizes.polynomial import example_of
from onnx_gpu.providers.cuda.target import STATIC_SHARED_BYTES, VECTOR_BYTES, WARP, Target
from onnx_gpu.providers.cuda.values.element_types import BFLOAT16, FLOAT16, FLOAT32
from onnx_gpu.providers.cuda.values.primitives import SLOW
from onnx_gpu.providers.cuda.values.scalars import Reduction
from onnx_gpu.providers.cuda.values.tensor import Tensor, fused_cost, lazy_ancestry
from onnx_gpu.providers.cuda.values.views import reshape

ROWS_AT_ONCE = 4

_MIN_WEIGHTS = 1 << 16  # with fewer, any kernel's time is that of its launch
_LINES = 8  # that a lane of `FloatWeights` loads at once

_WARPS_FOR_EACH_MULTIPROCESSOR = 32
_MIN_WARPS, _MAX_WARPS = 4, 16  # in a block

# Every tile computes x anew. While it waits for float weights, it has time for about a gated activation.
COST_HIDDEN_BY_LOADS = 3 * SLOW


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


def _can_run(gemm: Gemm, builder: Builder) -> bool:
    return gemm.dtype in (FLOAT16, BFLOAT16, FLOAT32) and gemm.weights is not None and bool(lines_of(gemm.weights))


def _is_default(gemm: Gemm, builder: Builder) -> bool:
    return bool(gemm.right.size >= _MIN_WEIGHTS and gemm.rows <= ROWS_AT_ONCE)


def _build(gemm: Gemm, builder: Builder) -> Tensor:
    """The weights are read as they lie, so a library can share them."""
    assert gemm.weights
    return few_rows_gemm(gemm, float_tiling(gemm.weights, builder), builder)


def float_tiling(weights: Tensor, builder: Builder) -> GemvTiling:
    lines = lines_of(weights)
    assert weights.view and lines
    is_column_major, stride = lines
    n, width = int(weights.shape[1]), VECTOR_BYTES // weights.dtype.itemsize
    run, owned = (width, _LINES) if is_column_major else (_LINES, width)
    # Row-major tiles are from one sector of memory to one cache line wide: the widest that still fill the GPU.
    wave = builder.target.wave
    across = 2 if is_column_major else next((lanes for lanes in (8, 4) if n >= lanes * owned * wave), 2)
    return GemvTiling(
        "gemv.cuh",
        "gemv",
        (int(is_column_major), across),
        (Pointer(weights), builder.guards.wrap(weights.view.offset), stride),
        tile=across * owned,
        span=WARP // across * run,
        free_cost=COST_HIDDEN_BY_LOADS,
    )


GEMV = Candidate[Gemm]("gemv", _can_run, _build, _is_default)


def few_rows_gemm(gemm: Gemm, tiling: GemvTiling, builder: Builder) -> Tensor:
    """There is one kernel for a single row, and one for any other number."""
    k, n = map(int, gemm.right.shape[-2:])
    rows, at_once = (1, 1) if gemm.rows <= 1 else (gemm.rows, ROWS_AT_ONCE)
    x = reshape(gemm.left, (gemm.rows, gemm.left.shape[-1]))
    if not is_cheap(x, tiling.free_cost // at_once):
        builder.materialize(x)
    tiles = int(ceil_div(n, tiling.tile))
    warps = warp_count(tiling, tiles, k, at_once, builder.target)
    return gemm.launch(
        builder,
        tiling.header,
        f"{tiling.function}<{', '.join(map(str, (at_once, warps, *tiling.template_arguments)))}>",
        [Elements(x), rows, n, k, *tiling.arguments],
        blocks=tiles * ceil_div(rows, at_once),
        threads=warps * WARP,
    )


def lines_of(weights: Tensor) -> tuple[bool, int] | None:
    """Whether a weight is column-major, and the stride of its lines, if all of them can be read 16 bytes at a time."""
    view = weights.view
    assert view is not None
    is_column_major = view.strides[0] == 1
    inner = 0 if is_column_major else 1
    stride, width = view.strides[1 - inner], VECTOR_BYTES // weights.dtype.itemsize
    is_aligned = all(example_of(size) % width == 0 for size in (view.offset, stride, weights.shape[inner]))
    return (is_column_major, example_of(stride)) if view.strides[inner] == 1 and is_aligned else None


def is_cheap(x: Tensor, limit: int) -> bool:
    ancestry = lazy_ancestry(x)
    reduces = any(tensor.formula and isinstance(tensor.formula.body, Reduction) for tensor in ancestry)
    return not reduces and fused_cost(ancestry) <= limit


def warp_count(tiling: GemvTiling, tiles: int, k: int, rows: int, target: Target) -> int:
    """Few tiles need many warps each to keep memory busy. The warps get equal shares of the spans, as far as may be."""
    shared_bytes = FLOAT32.itemsize * rows * (tiling.span + tiling.span // 8 + tiling.tile)  # of one warp
    wanted = min(
        max(_WARPS_FOR_EACH_MULTIPROCESSOR * target.wave // tiles, _MIN_WARPS),
        _MAX_WARPS,
        STATIC_SHARED_BYTES // shared_bytes,
    )
    spans = ceil_div(k, tiling.span)
    return int(max(ceil_div(spans, ceil_div(spans, wanted)), ceil_div(tiling.tile, WARP)))
