"""Tiles of a grouped GEMM on tensor cores, by `grouped_mma.cuh`, and the known answer that it must give first."""

from dataclasses import dataclass

import numpy as np

from onnx_gpu.operators.sizes import Size, ceil_div
from onnx_gpu.providers.cuda.codegen.kernel_text import headers_text
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.fusion.kernels import Elements, Pointer, Results
from onnx_gpu.providers.cuda.kernel_cache import KernelSource
from onnx_gpu.providers.cuda.kernel_checks import KnownAnswer
from onnx_gpu.providers.cuda.kernels.gemm.gemv import lines_of
from onnx_gpu.providers.cuda.target import VECTOR_BYTES
from onnx_gpu.providers.cuda.values.element_types import FLOAT32, DType, c_type
from onnx_gpu.providers.cuda.values.memory import View
from onnx_gpu.providers.cuda.values.tensor import Tensor, in_view

TILE_ROWS = 64

# As `GroupedTiling` has them. The header checks the bytes.
_TILE_COLUMNS, _THREADS = 128, 128
_SHARED_BYTES = 2 * (TILE_ROWS + _TILE_COLUMNS) * (128 + VECTOR_BYTES)


def first_matrix(weights: Tensor) -> Tensor:
    """Of stored weights of [groups, k, n]."""
    view = weights.view
    assert view is not None
    return in_view(View(view.buffer, view.strides[1:], view.offset), weights.shape[1:])


def can_multiply(weights: Tensor, builder: Builder) -> bool:
    """For weights whose lines are whole chunks."""
    dtype, target = weights.dtype, builder.target
    is_trusted = TensorCoreGroupedGemm(dtype) not in builder.choices.untrusted
    return target.uses_tensor_cores(dtype) and is_trusted and weights.shape[1] * dtype.itemsize % VECTOR_BYTES == 0


def multiply_tiles(
    x: Tensor, weights: Tensor, choice_in_slot: Tensor, group_of_tile: Tensor, per_token: Size, builder: Builder
) -> Tensor:
    """[choices, n], in float32."""
    lines, (_, k, n), tiles = lines_of(first_matrix(weights)), weights.shape, group_of_tile.shape[0]
    assert lines and weights.view
    is_column_major, stride = lines
    x = builder.dense(x)
    x = x if builder.store(x).buffer.is_aligned else builder.copy(x)
    out = Results(builder.empty((x.shape[0] * per_token, n), FLOAT32), lanes=2 if n % 2 == 0 else 1)
    offset, group_stride = map(builder.guards.wrap, (weights.view.offset, weights.view.strides[0]))
    routing = Elements(choice_in_slot), Elements(group_of_tile), tiles, per_token
    builder.kernel_families.add(TensorCoreGroupedGemm(x.dtype))
    builder.launch(
        "grouped_mma.cuh",
        f"grouped_mma<{int(is_column_major)}, {out.lanes}, {_SHARED_BYTES}>",
        [out, Pointer(x), *routing, n, k, Pointer(weights), offset, stride, group_stride],
        blocks=tiles * ceil_div(n, _TILE_COLUMNS),
        threads=_THREADS,
        shared_bytes=_SHARED_BYTES,
        tensor_cores=True,
    )
    return out.tensor


@dataclass(frozen=True)
class TensorCoreGroupedGemm:
    dtype: DType

    def __str__(self) -> str:
        return f"the kernel for experts in {'TF32' if self.dtype == FLOAT32 else self.dtype}"

    def known_answer(self) -> KnownAnswer:
        """With the weights both ways round. Small integers make the sums exact in every type."""
        rows, k, n, name = 43, 72, 88, "grouped_mma_known_answer"
        generator = np.random.default_rng(0)
        x, weights = (generator.integers(-8, 9, shape).astype(np.float64) for shape in ((rows, k), (k, n)))
        text = f"""using index_t = int;
{headers_text(("grouped_mma.cuh",))}
using T = {c_type(self.dtype)};
extern "C" __global__ void __launch_bounds__({_THREADS}, 1) {name}(float* out, const T* x, const T* w, const T* t) {{
  const auto choice = [](index_t, index_t row) {{ return row < {rows} ? row : -1; }};
  const auto group = [](index_t) {{ return 0; }};
  const auto results = [&](index_t row, index_t column) {{
    return [=](float value) {{ out[row * {n} + column] = value; }};
  }};
  grouped_mma<false, 1, {_SHARED_BYTES}>(results, x, choice, group, 1, 1, {n}, {k}, w, 0, {n}, 0);
  out += {rows * n};
  grouped_mma<true, 1, {_SHARED_BYTES}>(results, x, choice, group, 1, 1, {n}, {k}, t, 0, {k}, 0);
}}
"""
        inputs = tuple(np.ascontiguousarray(each).astype(self.dtype) for each in (x, weights, weights.T))
        source = KernelSource(name, text, _SHARED_BYTES)
        return KnownAnswer(source, _THREADS, inputs, FLOAT32, expected=np.stack([x @ weights] * 2), tolerance=0)
