"""Normalisations. Statistics are never computed in less than float32, whatever `stash_type` says."""

import math
from collections.abc import Sequence

from onnx_gpu.operators import shapes
from onnx_gpu.operators.normalization import (
    channel_count,
    channels_per_group,
    check_norm_order,
    mean_variance_axes,
    per_channel_shape,
    response_window,
)
from onnx_gpu.operators.sizes import Size
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.kernels.chunks import Chunks
from onnx_gpu.providers.cuda.kernels.reductions import chunks_if_split, reduce_window
from onnx_gpu.providers.cuda.ops.reductions import l1_norm, l2_norm, mean_over
from onnx_gpu.providers.cuda.registry import operators
from onnx_gpu.providers.cuda.values.element_types import DType, compute_type
from onnx_gpu.providers.cuda.values.scalars import Scalar, apply, choose, equal, maximum, select, within
from onnx_gpu.providers.cuda.values.tensor import Coordinates, Tensor, define
from onnx_gpu.providers.cuda.values.views import broadcast_to, convert, elementwise, reshape, widened


@operators.register("LayerNormalization", since=17)
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int,
    epsilon: float,
    stash_type: int,
    output_dtypes: Sequence[DType | None],
    builder: Builder,
) -> tuple[Tensor, ...]:
    centered, mean, variance = moments(x, range(shapes.normalize_axis(axis, x.rank), x.rank), builder)
    inverse = inverse_deviation(variance, epsilon)
    result = scale_and_shift(elementwise(Scalar.__mul__, centered, inverse), scale, bias, x.dtype)
    return result, *_as_outputs([mean, inverse], output_dtypes[1:])


@operators.register("RMSNormalization")
def rms_normalization(
    x: Tensor,
    scale: Tensor,
    *,
    axis: int,
    epsilon: float,
    stash_type: int,
    output_dtypes: Sequence[DType],
    builder: Builder,
) -> Tensor:
    x, (dtype,) = widened(x), output_dtypes
    squares = elementwise(lambda value: value * value, x)
    axes = range(shapes.normalize_axis(axis, x.rank), x.rank)
    inverse = inverse_deviation(mean_over(squares, axes, builder), epsilon)
    normalized = convert(elementwise(Scalar.__mul__, x, inverse), compute_type(dtype))
    return scale_and_shift(normalized, scale, None, dtype)


@operators.register("InstanceNormalization")
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float, builder: Builder) -> Tensor:
    scale, bias = per_channel(x, scale, "scale"), per_channel(x, bias, "the bias")
    return scale_and_shift(_standardized(x, range(2, x.rank), epsilon, builder), scale, bias, x.dtype)


@operators.register("GroupNormalization")
def group_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float,
    stash_type: int = 1,
    version: int,
    builder: Builder,
) -> Tensor:
    members = channels_per_group(x.shape, num_groups)
    if version < 21:  # one value for each group
        scale, bias = _repeated(scale, members), _repeated(bias, members)
    scale, bias = per_channel(x, scale, "scale"), per_channel(x, bias, "the bias")
    grouped = reshape(x, (x.shape[0], num_groups, members, *x.shape[2:]))
    normalized = reshape(_standardized(grouped, range(2, grouped.rank), epsilon, builder), x.shape)
    return scale_and_shift(normalized, scale, bias, x.dtype)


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
    builder: Builder,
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
        centered, batch_mean, batch_variance = moments(x, (0, *range(2, x.rank)), builder)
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


@operators.register("MeanVarianceNormalization", since=9)
def mean_variance_normalization(x: Tensor, *, axes: Sequence[int], epsilon: float = 1e-9, builder: Builder) -> Tensor:
    centered, _, variance = moments(x, mean_variance_axes(axes, x.rank), builder)
    deviation = elementwise(lambda value: apply("sqrt", value) + epsilon, variance)
    return elementwise(Scalar.__truediv__, centered, deviation, dtype=x.dtype)


@operators.register("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int, p: int, builder: Builder) -> Tensor:
    check_norm_order(p)
    norm = (l1_norm if p == 1 else l2_norm)(widened(x), [shapes.normalize_axis(axis, x.rank)], builder)
    return elementwise(lambda value, length: value / select(equal(length, 0), math.inf, length), x, norm)


@operators.register("LRN")
def local_response_normalization(x: Tensor, *, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    (below, _), channels = response_window(size), channel_count(x.shape)

    def element(index: Coordinates) -> Scalar:
        def square(tap: Coordinates) -> Scalar:
            channel = index[1] + tap[0] - below
            neighbour = choose(within(channel, channels), x[(index[0], channel, *index[2:])], 0)
            return neighbour * neighbour

        return x[index] / apply("power", bias + alpha / size * reduce_window([size], "add", square), beta)

    return define(x.shape, x.dtype, element)


def _standardized(x: Tensor, axes: Sequence[int], epsilon: float, builder: Builder) -> Tensor:
    centered, _, variance = moments(x, axes, builder)
    return elementwise(Scalar.__mul__, centered, inverse_deviation(variance, epsilon))


def _repeated(values: Tensor, times: int) -> Tensor:
    return reshape(broadcast_to(reshape(values, (values.size, 1)), (values.size, times)), [values.size * times])


def moments(x: Tensor, axes: Sequence[int], builder: Builder) -> tuple[Tensor, Tensor, Tensor]:
    """`x` less its mean, the mean, and the variance. Two passes, so that a large mean does no harm."""
    x = widened(x)
    if chunks := chunks_if_split(x, axes, builder):
        mean, variance = _merged_moments(chunks, math.prod(x.shape[axis] for axis in axes), x.dtype)
        return elementwise(Scalar.__sub__, x, mean), mean, variance
    mean = mean_over(x, axes, builder)
    centered = elementwise(Scalar.__sub__, x, mean)
    return centered, mean, mean_over(elementwise(lambda value: value * value, centered), axes, builder)


def _merged_moments(chunks: Chunks, length: Size, dtype: DType) -> list[Tensor]:
    """Each chunk sums its deviations from a pivot, and their squares.

    For 16-bit data the chunk's first element will do, and saves a pass. At worst that costs the variance as many bits
    as the chunk's length has, which float32 can spare.
    """

    def averaged(total: Scalar, chunk: Coordinates) -> Scalar:
        return total / maximum(chunks.count(chunk, dtype), 1)

    totals = chunks.reduce("add", lambda value, index, chunk: value)

    def pivot(chunk: Coordinates) -> Scalar:
        found = chunks.first(chunk) if chunks.layout.itemsize < dtype.itemsize else averaged(totals[chunk], chunk)
        return select(abs(found) < math.inf, found, 0)  # or an infinite mean would come out as NaN

    sums = chunks.reduce("add", lambda value, index, chunk: value - pivot(chunk))
    squares = chunks.reduce("add", lambda value, index, chunk: apply("power", value - pivot(chunk), 2))
    means, scatters = chunks.partials(
        lambda chunk: pivot(chunk) + averaged(sums[chunk], chunk),
        lambda chunk: maximum(squares[chunk] - sums[chunk] * averaged(sums[chunk], chunk), 0),
    )
    total = chunks.merge("add", lambda chunk, row: chunks.count(chunk, dtype) * means[chunk])

    def scatter_in_row(chunk: Coordinates, row: Coordinates) -> Scalar:
        offset: Scalar = means[chunk] - total[row] / length
        return scatters[chunk] + chunks.count(chunk, dtype) * offset * offset

    scatter = chunks.merge("add", scatter_in_row)
    return chunks.results(lambda row: total[row] / length, lambda row: scatter[row] / length)


def inverse_deviation(variance: Tensor, epsilon: float) -> Tensor:
    inverse = elementwise(lambda value: 1 / apply("sqrt", value + epsilon), variance)
    inverse.prefers_memory = variance.prefers_memory  # as its kernel's epilogue, and not for each element of the row
    return inverse


def scale_and_shift(x: Tensor, scale: Tensor, bias: Tensor | None, dtype: DType) -> Tensor:
    operands = [convert(each, x.dtype) for each in (scale, bias) if each is not None]
    for operand in operands:
        shapes.check_broadcasts_to(operand.shape, x.shape)
    return elementwise(lambda value, factor, *shift: sum(shift, value * factor), x, *operands, dtype=dtype)


def per_channel(x: Tensor, values: Tensor, name: str) -> Tensor:
    """`values` in the compute type of `x`, and shaped to broadcast along its channels."""
    return reshape(convert(values, compute_type(x.dtype)), per_channel_shape(x.shape, values.shape, name))


def _as_outputs(tensors: Sequence[Tensor], dtypes: Sequence[DType | None]) -> list[Tensor]:
    return [tensor if dtype is None else convert(tensor, dtype) for tensor, dtype in zip(tensors, dtypes, strict=False)]
