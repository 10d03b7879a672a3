"""The LSTM with quantised weights."""

from collections.abc import Sequence

import onnx_ir as ir

from onnx_gpu.operators.contrib import MICROSOFT
from onnx_gpu.operators.recurrence import check_quantized_weights, directions
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.ops.quantization import dynamic_quantize_linear
from onnx_gpu.providers.cuda.ops.recurrent import Cell, run_cell
from onnx_gpu.providers.cuda.registry import operators
from onnx_gpu.providers.cuda.values.element_types import FLOAT32
from onnx_gpu.providers.cuda.values.scalars import Scalar, cast
from onnx_gpu.providers.cuda.values.tensor import Tensor
from onnx_gpu.providers.cuda.values.views import elementwise, reshape, swap_last_axes


@operators.register("DynamicQuantizeLSTM", domain=MICROSOFT)
def dynamic_quantize_lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial_h: Tensor | None,
    initial_c: Tensor | None,
    peepholes: Tensor | None,
    w_scale: Tensor,
    w_zero_point: Tensor,
    r_scale: Tensor,
    r_zero_point: Tensor,
    *,
    direction: str,
    input_forget: int,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    hidden_size: int | None = None,
    builder: Builder,
    node: ir.Node,
) -> tuple[Tensor, ...]:
    """The whole input is quantised once, and the state at each step. The products are of what the codes stand for."""
    ways = directions("LSTM", direction, activations, activation_alpha, activation_beta)
    cell = Cell("LSTM", "LstmCoupledGates" if input_forget else "Lstm", ways, clip, quantizes_state=True)
    x = elementwise(_real_value, *dynamic_quantize_linear(x, builder=builder), dtype=FLOAT32)
    w, r = _real_weights(w, w_scale, w_zero_point), _real_weights(r, r_scale, r_zero_point)
    return run_cell(cell, (x, w, r, bias, lengths, initial_h, initial_c, peepholes), hidden_size, 0, builder, node)


def _real_value(code: Scalar, scale: Scalar, zero_point: Scalar) -> Scalar:
    return (cast(code, FLOAT32) - cast(zero_point, FLOAT32)) * scale


def _real_weights(codes: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    check_quantized_weights(codes.shape, scale.shape, zero_point.shape)
    shape = (codes.shape[0], 1, codes.shape[2] if scale.rank == 2 else 1)
    real = elementwise(_real_value, codes, reshape(scale, shape), reshape(zero_point, shape), dtype=FLOAT32)
    return swap_last_axes(real)
