"""Normalisations. Statistics are never computed in less than float32, whatever `stash_type` says."""

import math
from collections.abc import Sequence

import numpy as np

from onnx_gpu.operators import shapes
from onnx_gpu.operators.normalization import (
    channel_count,
    channels_per_group,
    check_norm_order,
    mean_variance_axes,
    per_channel_shape,
    response_window,
)
from onnx_gpu.providers.cpu.arrays import Array
from onnx_gpu.providers.cpu.ops.reductions import l1_norm, l2_norm, mean_over
from onnx_gpu.providers.cpu.registry import fresh, operators, widens


@operators.register("LayerNormalization", since=17)
@widens
@fresh
def layer_normalization(
    x: Array, scale: Array, bias: Array | None = None, *, axis: int, epsilon: float, stash_type: int
) -> tuple[Array, Array, Array]:
    result, mean, variance = _centered(x, _trailing_axes(x, axis))
    inverse_deviation = 1 / np.sqrt(variance + epsilon)
    result *= inverse_deviation
    return _scale_and_shift(result, scale, bias), mean, inverse_deviation


@operators.register("RMSNormalization")
@widens
@fresh
def rms_normalization(x: Array, scale: Array, *, axis: int, epsilon: float, stash_type: int) -> Array:
    return _scale_and_shift(x / np.sqrt(mean_over(x * x, _trailing_axes(x, axis)) + epsilon), scale, None)


@operators.register("InstanceNormalization")
@widens
@fresh
def instance_normalization(x: Array, scale: Array, bias: Array, *, epsilon: float) -> Array:
    scale, bias = _per_channel(x, scale, "scale"), _per_channel(x, bias, "the bias")
    result, _, variance = _centered(x, tuple(range(2, x.ndim)))
    return _scale_and_shift(result, scale / np.sqrt(variance + epsilon), bias)


@operators.register("GroupNormalization")
@widens
@fresh
def group_normalization(
    x: Array, scale: Array, bias: Array, *, num_groups: int, epsilon: float, stash_type: int = 1, version: int
) -> Array:
    members = channels_per_group(x.shape, num_groups)
    if version < 21:  # one value for each group
        scale, bias = scale.repeat(members), bias.repeat(members)
    result, _, variance = _centered(x.reshape(x.shape[0], num_groups, math.prod(x.shape[1:]) // num_groups), (2,))
    result /= np.sqrt(variance + epsilon)
    return _scale_and_shift(result.reshape(x.shape), _per_channel(x, scale, "scale"), _per_channel(x, bias, "the bias"))


@operators.register("BatchNormalization")
@widens
def batch_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int,
    spatial: int = 1,
    output_count: int,
) -> tuple[Array, ...]:
    shape, statistics_shape = x.shape, mean.shape
    if x.ndim == 1:
        x = x[:, None]
    elif not spatial and scale.ndim > 1:  # every position is a channel of its own
        x = x.reshape(shapes.flattened(shape, 1))
        scale, bias, mean, variance = (each.ravel() for each in (scale, bias, mean, variance))
    scale, bias = _per_channel(x, scale, "scale"), _per_channel(x, bias, "the bias")
    mean, variance = _per_channel(x, mean, "the mean"), _per_channel(x, variance, "the variance")
    if not training_mode:
        result = _scale_and_shift(x - mean, scale / np.sqrt(variance + epsilon), bias)
        return result.reshape(shape), *[each.reshape(statistics_shape) for each in (mean, variance)][: output_count - 1]
    result, batch_mean, batch_variance = _centered(x, (0, *range(2, x.ndim)))
    result = _scale_and_shift(result, scale / np.sqrt(batch_variance + epsilon), bias)
    running = (old * momentum + new * (1 - momentum) for old, new in ((mean, batch_mean), (variance, batch_variance)))
    return result.reshape(shape), *(each.reshape(statistics_shape) for each in (*running, batch_mean, batch_variance))


@operators.register("MeanVarianceNormalization", since=9)
@widens
def mean_variance_normalization(x: Array, *, axes: Sequence[int], epsilon: float = 1e-9) -> Array:
    result, _, variance = _centered(x, mean_variance_axes(axes, x.ndim))
    return np.asarray(result / (np.sqrt(variance) + epsilon))


@operators.register("LpNormalization")
@widens
def lp_normalization(x: Array, *, axis: int, p: int) -> Array:
    check_norm_order(p)
    norm = (l1_norm if p == 1 else l2_norm)(x, (shapes.normalize_axis(axis, x.ndim),))
    return np.asarray(x / np.where(norm == 0, np.inf, norm))


@operators.register("LRN")
@widens
def local_response_normalization(x: Array, *, size: int, alpha: float, beta: float, bias: float) -> Array:
    below, above = response_window(size)
    channels, squares = channel_count(x.shape), x * x
    total = squares.copy()
    for distance in range(1, min(above + 1, channels)):
        total[:, :-distance] += squares[:, distance:]
        if distance <= below:
            total[:, distance:] += squares[:, :-distance]
    return np.asarray(x / (bias + alpha / size * total) ** beta)


def _centered(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """A new array of `x` less its mean, the mean, and the variance. Two passes, so that a large mean does no harm."""
    mean = mean_over(x, axes)
    centered = x - mean
    return centered, mean, mean_over(centered * centered, axes)


def _scale_and_shift(result: Array, scale: Array, bias: Array | None) -> Array:
    """In place."""
    shapes.check_broadcasts_to(scale.shape, result.shape)
    result *= scale
    if bias is not None:
        shapes.check_broadcasts_to(bias.shape, result.shape)
        result += bias
    return result


def _trailing_axes(x: Array, axis: int) -> tuple[int, ...]:
    return tuple(range(shapes.normalize_axis(axis, x.ndim), x.ndim))


def _per_channel(x: Array, values: Array, name: str) -> Array:
    return values.reshape(per_channel_shape(x.shape, values.shape, name))
