"""Normalisations. Statistics are never computed in less than float32, whatever `stash_type` says."""

from collections.abc import Sequence

from onnx_gpu.operators import shapes
from onnx_gpu.providers.cuda.ops.reductions import mean_over
from onnx_gpu.providers.cuda.registry import operators
from onnx_gpu.providers.cuda.values.element_types import DType, compute_type
from onnx_gpu.providers.cuda.values.scalars import Scalar, apply
from onnx_gpu.providers.cuda.values.tensor import Tensor
from onnx_gpu.providers.cuda.values.views import convert, elementwise, reshape, widened


@operators.register("LayerNormalization")
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int,
    epsilon: float,
    stash_type: int,
    output_dtypes: Sequence[DType | None],
) -> tuple[Tensor, ...]:
    centered, mean, variance = moments(x, range(shapes.normalize_axis(axis, x.rank), x.rank))
    inverse = inverse_deviation(variance, epsilon)
    result = scale_and_shift(elementwise(Scalar.__mul__, centered, inverse), scale, bias, x.dtype)
    return result, *_as_outputs([mean, inverse], output_dtypes[1:])


@operators.register("BatchNormalization")
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int,
    spatial: int = 1,
    output_dtypes: Sequence[DType | None],
) -> tuple[Tensor, ...]:
    shape, statistics_shape = x.shape, mean.shape
    if x.rank == 1:
        x = reshape(x, (*shape, 1))
    elif not spatial and scale.rank > 1:  # every position is a channel of its own
        x = reshape(x, shapes.flattened(shape, 1))
        scale, bias, mean, variance = (reshape(each, [each.size]) for each in (scale, bias, mean, variance))
    scale, bias = per_channel(x, scale, "scale"), per_channel(x, bias, "the bias")
    mean, variance = per_channel(x, mean, "the mean"), per_channel(x, variance, "the variance")
    if training_mode:
        centered, batch_mean, batch_variance = moments(x, (0, *range(2, x.rank)))
        running = [
            elementwise(lambda old, new: old * momentum + new * (1 - momentum), *pair)
            for pair in ((mean, batch_mean), (variance, batch_variance))
        ]
        statistics, variance = [*running, batch_mean, batch_variance], batch_variance
    else:
        centered, statistics = elementwise(Scalar.__sub__, widened(x), mean), [mean, variance]
    gain = elementwise(Scalar.__mul__, scale, inverse_deviation(variance, epsilon))
    result = reshape(scale_and_shift(centered, gain, bias, x.dtype), shape)
    return result, *_as_outputs([reshape(each, statistics_shape) for each in statistics], output_dtypes[1:])


def moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """`x` less its mean, the mean, and the variance. Two passes, so that a large mean does no harm."""
    x = widened(x)
    mean = mean_over(x, axes)
    centered = elementwise(Scalar.__sub__, x, mean)
    return centered, mean, mean_over(elementwise(lambda value: value * value, centered), axes)


def inverse_deviation(variance: Tensor, epsilon: float) -> Tensor:
    return elementwise(lambda value: 1 / apply("sqrt", value + epsilon), variance)


def scale_and_shift(x: Tensor, scale: Tensor, bias: Tensor | None, dtype: DType) -> Tensor:
    operands = [convert(each, x.dtype) for each in (scale, bias) if each is not None]
    for operand in operands:
        shapes.check_broadcasts_to(operand.shape, x.shape)
    return elementwise(lambda value, factor, *shift: sum(shift, value * factor), x, *operands, dtype=dtype)


def per_channel(x: Tensor, values: Tensor, name: str) -> Tensor:
    """`values` in the compute type of `x`, and shaped to broadcast along its channels."""
    if x.rank < 2:
        raise ValueError("the input must have a batch axis and a channel axis")
    if values.shape != (x.shape[1],):
        raise ValueError(f"{name} must have one value for each of {x.shape[1]} channels")
    return reshape(convert(values, compute_type(x.dtype)), shapes.aligned_at_axis(values.shape, x.rank, 1))


def _as_outputs(tensors: Sequence[Tensor], dtypes: Sequence[DType | None]) -> list[Tensor]:
    return [tensor if dtype is None else convert(tensor, dtype) for tensor, dtype in zip(tensors, dtypes, strict=False)]
