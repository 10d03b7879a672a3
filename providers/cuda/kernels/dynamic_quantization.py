"""DynamicQuantizeLinear, by `ranges.cuh`. The kernel that stores its input also finds the range, where it can."""

from onnx_gpu.operators.sizes import ceil_div
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.fusion.kernels import FusedKernel, Pointer, Results, TemplateKernel
from onnx_gpu.providers.cuda.sizes.conditions import is_multiple, undecided
from onnx_gpu.providers.cuda.sizes.polynomial import plain
from onnx_gpu.providers.cuda.target import VECTOR_BYTES, WARP
from onnx_gpu.providers.cuda.values.element_types import FLOAT32, UINT8, UINT32
from onnx_gpu.providers.cuda.values.memory import Buffer
from onnx_gpu.providers.cuda.values.tensor import Tensor, in_buffer

_THREADS = 512
_RUNS_OF_A_THREAD = 4  # so that merging the ranges is a small part of a block's work


def quantize_by_range(x: Tensor, builder: Builder) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, the scale and the zero point of a float32 tensor that is not empty."""
    order, count, target = builder.natural_order(x), x.size, builder.target
    values = builder.aligned(x, order)
    buffer, widest = builder.store(values).buffer, VECTOR_BYTES // FLOAT32.itemsize
    lanes = widest if undecided([is_multiple(count, widest)]) == () else 1
    blocks = ceil_div(count, _THREADS * _RUNS_OF_A_THREAD * lanes)
    table = builder.empty([2 + 2 * target.block_limit(WARP)], UINT32)
    if buffer.size == plain(count) and _is_filled_by_stores(buffer, builder):
        buffer.range_table = buffer.range_table or builder.store(table).buffer
        table = in_buffer(buffer.range_table, table.shape)
    else:
        filled = Pointer(table, written=True, at_most=2 + 2 * blocks)
        builder.launch(
            "ranges.cuh", f"find_range<{lanes}>", [filled, Pointer(values), count], blocks=blocks, threads=_THREADS
        )
    codes, scale, zero_point = builder.empty([count], UINT8), builder.empty((), FLOAT32), builder.empty((), UINT8)
    parameters = (Pointer(each, read=False, written=True) for each in (scale, zero_point))
    resident_blocks = target.multiprocessors * (target.threads_per_multiprocessor // _THREADS)
    builder.launch(
        "ranges.cuh",
        f"quantize_by_range<{_THREADS}, {resident_blocks}, {lanes}>",
        [Results(codes, lanes=lanes), *parameters, Pointer(table), Pointer(values), count],
        blocks=blocks,
        threads=_THREADS,
    )
    return in_buffer(builder.store(codes).buffer, x.shape, order), scale, zero_point


def _is_filled_by_stores(buffer: Buffer, builder: Builder) -> bool:
    """Whether generated code writes all of it, in one kernel."""
    writers = [step for step in builder.steps if buffer in step.writes] if buffer.kind == "activation" else []
    return len(writers) == 1 and (
        isinstance(writer := writers[0], FusedKernel | TemplateKernel)
        and any(store.buffer is buffer for store in writer.stores)
    )
