"""Operators that draw new values in every run. `operators/randomness.py` says where their sequences start."""

import math
from collections.abc import Sequence

import numpy as np

from onnx_gpu.operators.inputs import HostArray
from onnx_gpu.operators.randomness import check_multinomial, drawn_shape, dropped_share
from onnx_gpu.operators.sizes import Size
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.kernels.scan import SUM, scan
from onnx_gpu.providers.cuda.ops.softmax import softmax
from onnx_gpu.providers.cuda.registry import operators
from onnx_gpu.providers.cuda.sizes.division import ravel
from onnx_gpu.providers.cuda.sizes.polynomial import Index
from onnx_gpu.providers.cuda.values.element_types import BOOL, FLOAT32, FLOAT64, INT64, DType, compute_type
from onnx_gpu.providers.cuda.values.host_floats import scalar_of
from onnx_gpu.providers.cuda.values.random_bits import as_fraction, random_bits
from onnx_gpu.providers.cuda.values.scalars import (
    PerRun,
    Scalar,
    apply,
    as_index,
    cast,
    constant,
    equal,
    minimum,
    select,
    value_of,
)
from onnx_gpu.providers.cuda.values.tensor import Coordinates, Tensor, define
from onnx_gpu.providers.cuda.values.views import convert, elementwise


@operators.register("RandomNormal")
@operators.register("RandomNormalLike")
def random_normal(
    like: Tensor | None = None,
    *,
    shape: Sequence[Size] = (),
    mean: float,
    scale: float,
    output_dtypes: Sequence[DType],
    random_key: PerRun,
) -> Tensor:
    shape, (dtype,) = drawn_shape(like, shape), output_dtypes
    wide = compute_type(dtype)

    def two_draws(position: Index) -> tuple[Scalar, Scalar]:
        if wide == FLOAT64:
            return random_bits(random_key, 2 * position), random_bits(random_key, 2 * position + 1)
        bits = random_bits(random_key, position)
        return bits, apply("shift_left", bits, 32)

    def box_muller(index: Coordinates) -> Scalar:
        first, second = (as_fraction(bits, wide) for bits in two_draws(ravel(index, shape)))
        radius = apply("sqrt", -2 * apply("log", 1 - first))
        return radius * apply("cos", second * math.tau) * scale + mean

    return _stored_once(define(shape, dtype, box_muller))


@operators.register("RandomUniform")
@operators.register("RandomUniformLike")
def random_uniform(
    like: Tensor | None = None,
    *,
    shape: Sequence[Size] = (),
    low: float,
    high: float,
    output_dtypes: Sequence[DType],
    random_key: PerRun,
) -> Tensor:
    shape, (dtype,) = drawn_shape(like, shape), output_dtypes
    with np.errstate(over="ignore"):
        bound = np.array(high).astype(dtype)
        last = np.nextafter(bound, np.array(low).astype(dtype))

    def scaled(fraction: Scalar) -> Scalar:
        # Not `fraction * (high - low) + low`, whose difference may overflow.
        half = fraction * (high / 2 - low / 2)
        value = cast(half + low + half, dtype)
        return select(equal(value, float(bound)), float(last), value)  # it was rounded up to the bound

    return _stored_once(elementwise(scaled, _fractions(random_key, shape, compute_type(dtype)), dtype=dtype))


@operators.register("Bernoulli")
def bernoulli(x: Tensor, *, output_dtypes: Sequence[DType], random_key: PerRun) -> Tensor:
    hits = elementwise(Scalar.__lt__, _fractions(random_key, x.shape, compute_type(x.dtype)), x, dtype=BOOL)
    return _stored_once(convert(hits, output_dtypes[0]))


@operators.register("Multinomial")
def multinomial(
    x: Tensor, *, sample_size: int, output_dtypes: Sequence[DType], random_key: PerRun, builder: Builder
) -> Tensor:
    check_multinomial(x.shape, sample_size)
    batch, classes = x.shape
    bounds = scan(softmax(convert(x, FLOAT64), [1], builder), 1, SUM, builder)
    fractions = _fractions(random_key, (batch, sample_size), FLOAT64)

    def first_class_above_draw(index: Coordinates) -> Scalar:
        """A binary search, with a step for each bit of the last class."""
        draw = fractions[index] * bounds[index[0], classes - 1]
        found: Scalar = constant(0, INT64)
        for bit in reversed(range(_bit_length(classes - 1))):
            further = minimum(found + (1 << bit), value_of(classes - 1))
            found = select(bounds[index[0], as_index(further - 1, classes)] <= draw, further, found)
        return cast(found, output_dtypes[0])

    return define(fractions.shape, output_dtypes[0], first_class_above_draw)


@operators.register("Dropout", host=["ratio", "training_mode"])
def dropout(
    x: Tensor,
    ratio: HostArray | None = None,
    training_mode: HostArray | None = None,
    *,
    output_dtypes: Sequence[DType | None],
    random_key: PerRun,
) -> tuple[Tensor, Tensor]:
    mask_type = output_dtypes[1] if len(output_dtypes) > 1 and output_dtypes[1] is not None else BOOL
    if (dropped := dropped_share(ratio, training_mode)) is None:
        return x, define(x.shape, mask_type, lambda _: 1)  # before opset 10 the mask has the data's type
    least, rest = scalar_of(dropped, FLOAT32), scalar_of(1 - dropped, compute_type(x.dtype))
    kept = elementwise(lambda fraction: fraction >= least, _fractions(random_key, x.shape, FLOAT32), dtype=BOOL)
    return elementwise(lambda value, keep: select(keep, value / rest, 0), x, kept), kept


def _fractions(key: PerRun, shape: Sequence[Size], dtype: DType) -> Tensor:
    """Uniform in [0, 1). No rounding is involved, so every kernel that computes an element finds the same."""
    return define(shape, dtype, lambda index: as_fraction(random_bits(key, ravel(index, shape)), dtype))


def _stored_once(tensor: Tensor) -> Tensor:
    """Drawing an element costs far more than loading it."""
    tensor.prefers_memory = True
    return tensor


def _bit_length(size: Size) -> int:
    """By comparisons, so that a plan serves every size up to the next power of two."""
    bits = 0
    while size >= 1 << bits:
        bits += 1
    return bits
