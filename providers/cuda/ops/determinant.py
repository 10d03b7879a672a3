"""Det."""

from onnx_gpu.operators.shapes import square_side
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.fusion.kernels import Pointer
from onnx_gpu.providers.cuda.registry import operators
from onnx_gpu.providers.cuda.values.tensor import Tensor, define
from onnx_gpu.providers.cuda.values.views import convert, widened


@operators.register("Det")
def determinant(x: Tensor, *, builder: Builder) -> Tensor:
    side = square_side(x.shape)
    if x.is_empty:
        return define(x.shape[:-2], x.dtype, lambda _: 1)
    matrices = builder.copy(widened(x))
    result = builder.empty(x.shape[:-2], matrices.dtype)
    threads = 32 if side <= 16 else 512
    builder.launch(
        "determinant.cuh",
        f"determinants<{threads}>",
        [Pointer(result, read=False, written=True), Pointer(matrices, written=True), result.size, side],
        blocks=result.size,
        threads=threads,
    )
    return convert(result, x.dtype)
