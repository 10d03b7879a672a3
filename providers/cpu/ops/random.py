"""Operators that draw new values in every run. `operators/seeds.py` says where their sequences start.

The `seed` and `dtype` attributes have had their effect before the call: on the generator, and on the output's type.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.random import Generator

from onnx_gpu.ir.types import numpy_dtype
from onnx_gpu.operators import shapes
from onnx_gpu.operators.inputs import only_element
from onnx_gpu.providers.cpu.arrays import Array
from onnx_gpu.providers.cpu.conversion import convert
from onnx_gpu.providers.cpu.ops.softmax import softmax
from onnx_gpu.providers.cpu.precision import widened
from onnx_gpu.providers.cpu.registry import operators


@operators.register("RandomNormal")
def random_normal(
    *, shape: Sequence[int], mean: float, scale: float, dtype: int, seed: float | None = None, generator: Generator
) -> Array:
    return generator.standard_normal(shapes.checked_shape(shape)) * scale + mean


@operators.register("RandomNormalLike")
def random_normal_like(
    x: Array, *, mean: float, scale: float, dtype: int | None = None, seed: float | None = None, generator: Generator
) -> Array:
    return generator.standard_normal(x.shape) * scale + mean


@operators.register("RandomUniform")
def random_uniform(
    *, shape: Sequence[int], low: float, high: float, dtype: int, seed: float | None = None, generator: Generator
) -> Array:
    return _uniform(generator, shapes.checked_shape(shape), low, high, numpy_dtype(dtype))


@operators.register("RandomUniformLike")
def random_uniform_like(
    x: Array, *, low: float, high: float, dtype: int | None = None, seed: float | None = None, generator: Generator
) -> Array:
    return _uniform(generator, x.shape, low, high, x.dtype if dtype is None else numpy_dtype(dtype))


def _uniform(generator: Generator, shape: Sequence[int], low: float, high: float, dtype: np.dtype[Any]) -> Array:
    values = np.asarray(generator.random(shape) * (high - low) + low).astype(dtype)
    bound = np.array(high).astype(dtype)
    return np.where(values == bound, np.nextafter(bound, np.array(low).astype(dtype)), values)  # rounded up to it


@operators.register("Bernoulli")
def bernoulli(x: Array, *, dtype: int | None = None, seed: float | None = None, generator: Generator) -> Array:
    return np.asarray(generator.random(x.shape) < widened(x))


@operators.register("Multinomial")
def multinomial(x: Array, *, sample_size: int, dtype: int, seed: float | None = None, generator: Generator) -> Array:
    if x.ndim != 2 or x.shape[1] == 0:
        raise ValueError("the input must have shape [batch, classes], with at least one class")
    if sample_size < 1:
        raise ValueError(f"sample_size must be positive, not {sample_size}")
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
    x: Array,
    ratio: Array | None = None,
    training_mode: Array | None = None,
    *,
    seed: int | None = None,
    generator: Generator,
) -> tuple[Array, Array]:
    if training_mode is None or not only_element(training_mode, "training_mode"):
        return x, np.broadcast_to(np.True_, x.shape)
    dropped = 0.5 if ratio is None else float(only_element(ratio, "ratio"))
    if not 0 <= dropped < 1:
        raise ValueError(f"ratio must be at least 0 and less than 1, not {dropped}")
    kept = np.asarray(generator.random(x.shape) >= dropped)
    scaled = (x if x.dtype == np.float64 else x.astype(np.float32)) / (1 - dropped)
    return convert(np.where(kept, scaled, 0), x.dtype), kept
