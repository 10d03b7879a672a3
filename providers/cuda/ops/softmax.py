"""Softmax, LogSoftmax and Hardmax."""

from collections.abc import Callable, Sequence

from onnx_gpu.operators.shapes import flattened, normalize_axis
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.ops.reductions import arg_max, max_over, sum_over
from onnx_gpu.providers.cuda.registry import operators
from onnx_gpu.providers.cuda.values.scalars import Scalar, apply, cast, equal, select, value_of
from onnx_gpu.providers.cuda.values.tensor import Coordinates, Tensor, define
from onnx_gpu.providers.cuda.values.views import broadcast_read, elementwise, reshape, widened

_Normalization = Callable[[Tensor, Sequence[int], Builder], Tensor]


def _less_peak(x: Tensor, axes: Sequence[int], builder: Builder) -> Tensor:
    x = widened(x)
    return elementwise(Scalar.__sub__, x, max_over(x, axes, builder))


def softmax(x: Tensor, axes: Sequence[int], builder: Builder) -> Tensor:
    powers = elementwise(lambda value: apply("exp", value), _less_peak(x, axes, builder))
    totals = sum_over(powers, axes, builder)
    result = elementwise(lambda power, total: power * (1 / total), powers, totals, dtype=x.dtype)
    result.softmax_of = (x, axes[0]) if len(axes) == 1 else None
    return result


def log_softmax(x: Tensor, axes: Sequence[int], builder: Builder) -> Tensor:
    shifted = _less_peak(x, axes, builder)
    # The peak's own term, 1, is left out of the sum, or it would swallow the terms of tiny probabilities.
    powers = elementwise(lambda value: select(equal(value, 0), 0, apply("exp", value)), shifted)
    others = sum_over(powers, axes, builder)
    peaks = sum_over(elementwise(lambda value: cast(equal(value, 0), value.dtype), shifted), axes, builder)
    return elementwise(
        lambda value, rest, count: value - apply("log1p", rest + (count - 1)), shifted, others, peaks, dtype=x.dtype
    )


def _hardmax(x: Tensor, axes: Sequence[int], builder: Builder) -> Tensor:
    if x.is_empty:
        return x
    if len(axes) > 1:
        return reshape(_hardmax(reshape(x, flattened(x.shape, axes[0])), [1], builder), x.shape)
    peak = arg_max(x, axis=axes[0], keepdims=1, builder=builder)

    def element(index: Coordinates) -> Scalar:
        return cast(equal(broadcast_read(peak, index, x.shape), value_of(index[axes[0]])), x.dtype)

    return define(x.shape, x.dtype, element)


def _register(op_type: str, function: _Normalization) -> None:
    @operators.register(op_type, since=13)
    def along_axis(x: Tensor, *, axis: int, builder: Builder) -> Tensor:
        return function(x, [normalize_axis(axis, x.rank)], builder)

    @operators.register(op_type, until=13)
    def from_axis_on(x: Tensor, *, axis: int, builder: Builder) -> Tensor:
        return function(x, range(normalize_axis(axis, x.rank), x.rank), builder)


_register("Softmax", softmax)
_register("LogSoftmax", log_softmax)
_register("Hardmax", _hardmax)
