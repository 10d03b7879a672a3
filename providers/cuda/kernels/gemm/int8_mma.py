"""Products of 8-bit codes with constant ones, on tensor cores by `int8_mma.cuh`, which takes any epilogue.

The kernel reads activations as they are, signed or not, and fills every gap with their zero point p. With the weights
made signed, and q their zero point, it gives the first two terms of

    sum (a - p)(b - q)  =  sum ab  -  q sum a  -  p (sum b - kq)
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_gpu.device.arena import align
from onnx_gpu.operators.sizes import Shape, ceil_div
from onnx_gpu.operators.windows import Window
from onnx_gpu.providers.cuda.codegen.kernel_text import headers_text
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.fusion.kernels import Elements, Pointer, Results, TemplateVariant
from onnx_gpu.providers.cuda.kernel_cache import KernelSource
from onnx_gpu.providers.cuda.kernel_checks import KnownAnswer
from onnx_gpu.providers.cuda.kernels.candidates import Candidate
from onnx_gpu.providers.cuda.kernels.gemm.cublaslt_int8 import CUBLASLT_INT8
from onnx_gpu.providers.cuda.kernels.gemm.problem import Gemm
from onnx_gpu.providers.cuda.kernels.gemm.signed_codes import is_centered, lowered, signed_recipe
from onnx_gpu.providers.cuda.sizes.conditions import exceeds, undecided
from onnx_gpu.providers.cuda.sizes.division import unravel
from onnx_gpu.providers.cuda.sizes.polynomial import Index, plain
from onnx_gpu.providers.cuda.target import VECTOR_BYTES, WARP
from onnx_gpu.providers.cuda.values.dequantized import IntegerSums
from onnx_gpu.providers.cuda.values.element_types import FLOAT64, INT8, INT32, INT64, DType, c_type
from onnx_gpu.providers.cuda.values.memory import View, channels_last
from onnx_gpu.providers.cuda.values.recipes import Derived
from onnx_gpu.providers.cuda.values.scalars import (
    Scalar,
    as_index,
    at_least,
    cast,
    choose,
    combine_all,
    constant,
    select,
    value_of,
    within,
)
from onnx_gpu.providers.cuda.values.tensor import Coordinates, Tensor, define, from_array, in_buffer, in_view
from onnx_gpu.providers.cuda.values.views import broadcast_to, reshape
from onnx_gpu.providers.cuda.values.weights import derived_weight, recipe_of

LEAST_PIECE = 4  # the fewest bytes that one asynchronous copy takes
_DEPTH, _STAGES, _COLUMNS_OF_A_LANE = 64, 4, 8
_PAST_THE_END = 30  # the bit of the pieces that pad k, which is a gap in every row
_WASTE_WORTH_A_WIDE_TILE = 1.2
_NO_WINDOW = Window((), (), (), (), (), ())

# A library writes its sums as int32, for another kernel to read. Up to this k, moving those 8 bytes takes an H100
# longer than two thirds of the products behind them do.
_SHORT_K = 2048


class _Tiling(NamedTuple):
    warps_down: int
    warps_across: int
    row_tiles: int  # of each warp

    @property
    def height(self) -> int:
        return 16 * self.row_tiles * self.warps_down

    @property
    def width(self) -> int:
        return 32 * self.warps_across

    @property
    def threads(self) -> int:
        return WARP * self.warps_down * self.warps_across

    @property
    def shared_bytes(self) -> int:
        return _STAGES * _DEPTH * (self.height + self.width)

    def c_type(self, piece: int) -> str:
        return f"Int8Tiling<{', '.join(map(str, (*self, piece)))}>"


_WIDE, _NARROW, _SMALL = _Tiling(2, 4, 4), _Tiling(4, 2, 2), _Tiling(2, 2, 2)


@dataclass(frozen=True)
class Int8Mma:
    """All tilings use the same `mma`, `ldmatrix` and groups of `cp.async`."""

    dtype: DType

    def __str__(self) -> str:
        return f"the tensor-core kernel for products of {self.dtype}"

    def known_answer(self) -> KnownAnswer:
        (m, n, k), generator, name = (75, 40, 6 * _DEPTH), np.random.default_rng(0), "int8_mma_known_answer"
        a, b = (generator.integers(0, 256, (rows, k)).astype(dtype) for rows, dtype in ((m, self.dtype), (n, INT8)))
        text = f"""using index_t = int;
{headers_text(("int8_mma.cuh",))}
using A = {c_type(self.dtype)};
extern "C" __global__ void {name}(double* out, const A* a, const int8_t* b) {{
  const auto results = [&](index_t, index_t row, index_t column) {{
    return [=](int32_t sum) {{ out[row * {n} + column] = sum; }};
  }};
  const auto start = [](index_t, index_t row) {{ return row * {k}; }};
  const auto gaps = [](index_t) {{ return 1; }};
  const auto offset = [](index_t piece) {{ return piece * 16; }};
  const auto taps = [](index_t piece) {{ return piece == 3; }};
  const auto zero = [](index_t, index_t column) {{ return column - 9; }};
  int8_mma<{_SMALL.c_type(16)}, true, 1>(results, a, start, gaps, offset, taps, A(77), b, zero, 1, {m}, {n}, {k});
}}
"""
        seen = np.where(np.arange(k) // 16 == 3, 77, a).astype(FLOAT64)
        source, expected = KernelSource(name, text, _SMALL.shared_bytes), seen @ (b.T - (np.arange(n) - 9))
        return KnownAnswer(source, _SMALL.threads, (a, b), FLOAT64, expected, tolerance=0)


class CodeConvolution(NamedTuple):
    """With ONNX's order of axes. A plain product is one without spatial axes."""

    x: Tensor  # from `with_whole_pieces`
    w: Tensor  # a constant
    window: Window
    groups: int
    x_zero: Scalar
    w_zeros: Tensor  # one, or one for each output channel

    @property
    def places(self) -> Shape:
        return self.x.shape[0], *self.window.output


def can_convolve(dtype: DType, window: Window, builder: Builder) -> bool:
    has_enough_bits = sum(window.kernel[axis] for axis in _padded_axes(window)) <= _PAST_THE_END
    return has_enough_bits and Int8Mma(dtype) not in builder.choices.untrusted


def with_whole_pieces(x: Tensor, order: Sequence[int], x_zero: Scalar, builder: Builder) -> Tensor:
    """`x` in memory, with the axis that is last in `order` padded."""
    axis, length = order[-1], int(x.shape[order[-1]])
    if length % LEAST_PIECE == 0:
        return builder.aligned(x, order)
    shape = (*x.shape[:axis], align(length, LEAST_PIECE), *x.shape[axis + 1 :])
    return builder.aligned(define(shape, x.dtype, lambda at: choose(within(at[axis], length), x[at], x_zero)), order)


def convolve_codes(conv: CodeConvolution, nodes: Sequence[ir.Node], builder: Builder) -> Tensor:
    """The sums, as [groups, places, a group's outputs]."""
    x, w, window, groups, x_zero, w_zeros = conv
    outputs, channels, rows = int(w.shape[0]), int(x.shape[1]) // groups, math.prod(conv.places)
    n, piece, length = outputs // groups, _widest_access(channels), math.prod(window.kernel) * channels
    k, codes = align(length, _DEPTH), signed_recipe(recipe_of(w, channels_last(w.rank)), w.dtype)
    codes = Derived("zero_padded", (codes,), ((outputs, *window.kernel, channels),))
    lines = Derived("strided", (codes,), ((outputs, length), (length, 1), 0))
    weights = derived_weight((outputs, k), INT8, Derived("zero_padded", (lines,), ((outputs, k),)))
    column_sums = derived_weight((groups, n), INT32, Derived("row_sums", (lines,)))
    has_zeros, given = not is_centered(w_zeros), reshape(broadcast_to(w_zeros, [outputs]), (groups, n))
    zeros = define((groups, n), INT32, lambda index: lowered(given[index], w.dtype) if has_zeros else 0)

    def finished(total: Scalar, index: Coordinates) -> Scalar:
        column_sum = column_sums[index[::2]]
        return total - cast(x_zero, INT32) * (
            column_sum - zeros[index[::2]] * value_of(k, INT32) if has_zeros else column_sum
        )

    sums = IntegerSums((groups, rows, n), INT32)
    sums.view = builder.empty(sums.shape, INT32).view
    results = Results(sums, finished, lanes=min(_widest_access(n), _COLUMNS_OF_A_LANE))

    def variant(tiling: _Tiling) -> TemplateVariant:
        function = f"int8_mma<{tiling.c_type(piece)}, {str(has_zeros).lower()}, {results.lanes}>"
        blocks = groups * ceil_div(rows, tiling.height) * ceil_div(n, tiling.width)
        return TemplateVariant((), function, blocks, tiling.threads, tiling.shared_bytes)

    # The larger tiles read less, and are taken once there is one for each multiprocessor.
    large = _WIDE if align(n, _WIDE.width) <= _WASTE_WORTH_A_WIDE_TILE * align(n, _NARROW.width) else _NARROW
    row_tiles = int(ceil_div(builder.target.wave, groups * ceil_div(n, large.width)))
    conditions = undecided([exceeds(rows, max(row_tiles - 1, 1) * large.height)])
    general = variant(large if conditions == () else _SMALL)
    geometry = map(Elements, (*_of_rows(conv), *_of_pieces(conv, piece, k)))
    builder.kernel_families.add(Int8Mma(x.dtype))
    builder.launch(
        "int8_mma.cuh",
        general.function,
        [results, Pointer(x), *geometry, x_zero, Pointer(weights), Elements(zeros), groups, rows, n, k],
        blocks=general.blocks,
        threads=general.threads,
        shared_bytes=general.shared_bytes,
        tensor_cores=True,
        nodes=nodes,
        variants=[variant(large)._replace(conditions=conditions)] if conditions else (),
        serves_any_shape=bool(window.kernel),  # a network has dozens of convolutions, and few shapes of products
        # One block's epilogue then runs beside another's products.
        resident_blocks=2 if 2 * large.shared_bytes < builder.target.shared_bytes else 1,
    )
    return sums


def _widest_access(channels: int) -> int:
    """Of only three widths, so that few layers need a kernel of their own."""
    return next(width for width in (VECTOR_BYTES, LEAST_PIECE, 1) if channels % width == 0)


def _padded_axes(window: Window) -> list[int]:
    """Each tap along each of these has a bit, in this order."""
    pads = zip(window.pads_before, window.pads_after, strict=True)
    return [axis for axis, ends in enumerate(pads) if any(plain(pad) != 0 for pad in ends)]


def _of_rows(conv: CodeConvolution) -> tuple[Tensor, Tensor]:
    """Where each window starts, and the bits of its taps that lie outside the input."""
    x, window, rows = conv.x, conv.window, math.prod(conv.places)
    taps = [(axis, tap) for axis in _padded_axes(window) for tap in range(window.kernel[axis])]

    def corner(row: Index) -> list[Index]:
        image, *place = unravel(row, conv.places)
        steps = zip(place, window.strides, window.pads_before, strict=True)
        return [image, *(at * stride - plain(before) for at, stride, before in steps)]

    def start(index: Coordinates) -> Scalar:
        assert x.view is not None
        image, *first = corner(index[1])
        return value_of(x.view.position((image, index[0] * (int(x.shape[1]) // conv.groups), *first)))

    def gaps(index: Coordinates) -> Scalar:
        _, *first = corner(index[0])
        inside = (within(first[axis] + tap * window.dilations[axis], x.shape[2 + axis]) for axis, tap in taps)
        bits = [select(each, constant(0, INT32), 1 << bit) for bit, each in enumerate(inside)]
        return combine_all("or", [constant(1 << _PAST_THE_END, INT32), *bits])

    return define((conv.groups, rows), INT64, start), define([rows], INT32, gaps)


def _of_pieces(conv: CodeConvolution, piece: int, k: int) -> tuple[Tensor, Tensor]:
    """How far each piece of k lies from its window's start, and the bits of its tap. Tables spare the divisions."""
    x, window, count = conv.x, conv.window, k // piece
    sizes, padded = (*window.kernel, int(x.shape[1]) // conv.groups // piece), _padded_axes(window)
    if not window.kernel:
        past = constant(1 << _PAST_THE_END, INT32)
        offsets = define([count], INT64, lambda at: value_of(at[0] * piece))
        return offsets, define([count], INT32, lambda at: select(at_least(at[0], sizes[-1]), past, 0))
    *taps, places = np.unravel_index(np.arange(count) % math.prod(sizes), sizes)
    bits = np.where(np.arange(count) < math.prod(sizes), 0, 1 << _PAST_THE_END)
    for axis in padded:
        bits |= 1 << taps[axis] + sum(window.kernel[earlier] for earlier in padded if earlier < axis)
    shifts = (tap * dilation for tap, dilation in zip(taps, window.dilations, strict=True))
    table = from_array(np.stack([bits, places * piece, *shifts], axis=1).astype(INT32))

    def offset(index: Coordinates) -> Scalar:
        assert x.view is not None
        reaches = sizes[-1] * piece, *(size * step for size, step in zip(window.kernel, window.dilations, strict=True))
        along = (as_index(table[index[0], at], reach) if reach > 1 else 0 for at, reach in enumerate(reaches, 1))
        return value_of(x.view.position((0, *along)))

    return define([count], INT64, offset), define([count], INT32, lambda index: table[index[0], 0])


def _can_run(gemm: Gemm, builder: Builder) -> bool:
    if not (gemm.zero_points and gemm.weights) or gemm.gathers or gemm.right.rank != 2:
        return False
    return plain(gemm.zero_points[0].size) == 1 and can_convolve(gemm.left.dtype, _NO_WINDOW, builder)


def _build(gemm: Gemm, builder: Builder) -> Tensor:
    assert gemm.zero_points and gemm.weights and gemm.weights.view
    (row_zero, column_zeros), view = gemm.zero_points, gemm.weights.view
    x_zero, w_zeros = row_zero[[0] * row_zero.rank], reshape(column_zeros, [column_zeros.size])
    stored = with_whole_pieces(gemm.left, range(gemm.left.rank), x_zero, builder)
    x = in_buffer(builder.store(stored).buffer, (gemm.rows, stored.shape[-1]))
    w = in_view(View(view.buffer, view.strides[::-1], view.offset), gemm.weights.shape[::-1])
    return reshape(
        convolve_codes(CodeConvolution(x, w, _NO_WINDOW, 1, x_zero, w_zeros), gemm.nodes, builder), gemm.shape
    )


def _is_default(gemm: Gemm, builder: Builder) -> bool:
    has_library = builder.choices.allows(gemm.nodes[0], CUBLASLT_INT8.name) and CUBLASLT_INT8.can_run(gemm, builder)
    return not has_library or bool(gemm.k <= _SHORT_K)


INT8_MMA = Candidate[Gemm]("int8_mma", _can_run, _build, _is_default)
