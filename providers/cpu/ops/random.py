"""Operators that draw new values in every run. `operators/randomness.py` says where their sequences start."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.random import Generator

from onnx_gpu.operators.randomness import check_multinomial, drawn_shape, dropped_share
from onnx_gpu.providers.cpu.arrays import Array, widened
from onnx_gpu.providers.cpu.conversion import convert
from onnx_gpu.providers.cpu.ops.softmax import softmax
from onnx_gpu.providers.cpu.registry import operators


@operators.register("RandomNormal")
@operators.register("RandomNormalLike")
def random_normal(
    like: Array | None = None, *, shape: Sequence[int] = (), mean: float, scale: float, generator: Generator
) -> Array:
    return generator.standard_normal(drawn_shape(like, shape)) * scale + mean


@operators.register("RandomUniform")
@operators.register("RandomUniformLike")
def random_uniform(
    like: Array | None = None,
    *,
    shape: Sequence[int] = (),
    low: float,
    high: float,
    output_dtypes: tuple[np.dtype[Any]],
    generator: Generator,
) -> Array:
    (dtype,) = output_dtypes
    values = np.asarray(generator.random(drawn_shape(like, shape)) * (high - low) + low).astype(dtype)
    bound = np.array(high).astype(dtype)
    return np.where(values == bound, np.nextafter(bound, np.array(low).astype(dtype)), values)  # rounded up to it


@operators.register("Bernoulli")
def bernoulli(x: Array, *, generator: Generator) -> Array:
    return np.asarray(generator.random(x.shape) < widened(x))


@operators.register("Multinomial")
def multinomial(x: Array, *, sample_size: int, generator: Generator) -> Array:
    check_multinomial(x.shape, sample_size)
    bounds = softmax(x.astype(np.float64), 1).cumsum(1)
    draws = generator.random((len(x), sample_size)) * bounds[:, -1:]
    # A binary search of every row at once, for the first class whose bound is above the draw.
    classes = np.zeros(draws.shape, np.int64)
    for bit in reversed(range(x.shape[1].bit_length())):
        further = np.minimum(classes + (1 << bit), x.shape[1] - 1)
        classes = np.where(np.take_along_axis(bounds, further - 1, 1) <= draws, further, classes)
    return classes


@operators.register("Dropout")
def dropout(
    x: Array, ratio: Array | None = None, training_mode: Array | None = None, *, generator: Generator
) -> tuple[Array, Array]:
    if (dropped := dropped_share(ratio, training_mode)) is None:
        return x, np.broadcast_to(np.True_, x.shape)
    kept = np.asarray(generator.random(x.shape) >= dropped)
    scaled = (x if x.dtype == np.float64 else x.astype(np.float32)) / (1 - dropped)
    return convert(np.where(kept, scaled, 0), x.dtype), kept
