"""A GEMM of any element type without tensor cores, by `gemm.cuh`: what runs when no library takes the problem."""

from onnx_gpu.operators.sizes import ceil_div
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.fusion.kernels import Elements, Results
from onnx_gpu.providers.cuda.values.tensor import Tensor
from onnx_gpu.providers.cuda.values.views import widened

_TILE_SIDE = 16  # threads


def simt_gemm(a: Tensor, b: Tensor, builder: Builder) -> Tensor:
    """[batches, m, k] times [batches, k, n], in the compute type. The operands' formulas are fused into the kernel."""
    (batches, m, k), n = a.shape, b.shape[2]
    result = builder.empty((batches, m, n), widened(a).dtype)
    span = 1 if any(isinstance(size, int) and size <= _TILE_SIDE for size in (m, n)) else 4
    builder.launch(
        "gemm.cuh",
        f"simt_gemm<{_TILE_SIDE}, {span}>",
        [Results(result), Elements(a), Elements(b), batches, m, n, k],
        blocks=batches * ceil_div(m, _TILE_SIDE * span) * ceil_div(n, _TILE_SIDE * span),
        threads=_TILE_SIDE**2,
    )
    return result
