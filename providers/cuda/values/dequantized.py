"""Results of DequantizeLinear, which remember their codes, so that a product can read those instead."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from onnx_gpu.operators.quantization import Granularity
from onnx_gpu.providers.cuda.values.element_types import DType
from onnx_gpu.providers.cuda.values.recipes import Derived, Recipe
from onnx_gpu.providers.cuda.values.scalars import Read, is_computed
from onnx_gpu.providers.cuda.values.tensor import Coordinates, Tensor, coordinates, define, in_view, new_variables
from onnx_gpu.providers.cuda.values.tracing import expanded
from onnx_gpu.providers.cuda.values.weights import derived_weight, recipe_of


class Quantized(NamedTuple):
    """(codes - zero_point) * scale. All have one rank, and the last two broadcast, or are for blocks along an axis."""

    codes: Tensor
    scale: Tensor
    zero_point: Tensor | None
    grain: Granularity


class Dequantized(Tensor):
    """A product's weights also have a view, of floats. Those are uploaded only if no kernel takes the codes."""

    source: Quantized
    is_weight = False


class IntegerSums(Tensor):
    """A result of our kernel for codes. Unless its epilogue makes codes of them again, they take four bytes each."""


def dequantized_weight(source: Quantized, dtype: DType) -> Dequantized:
    """All parts of `source` are constants."""
    recipes = tuple(recipe_of(each) for each in source[:3] if each)
    return _weight(
        source, dtype, Derived("dequantize", recipes, ((source.grain.axis, source.grain.block_size, dtype),))
    )


def converted_weight(x: Tensor, dtype: DType) -> Dequantized | None:
    """The cast of a product's dequantised weights."""
    source = quantized_weight_behind(x)
    if source is None:
        return None
    return _weight(source, dtype, Derived("cast", (recipe_of(dequantized_weight(source, x.dtype)),), (dtype,)))


def quantized_weight_behind(x: Tensor) -> Quantized | None:
    """With the axes of `x`, which may have been transposed."""
    index = coordinates(new_variables(x.shape))
    read = _read_behind(x, index)
    if read is None or not isinstance(found := read.tensor, Dequantized) or not found.is_weight:
        return None
    order = [list(read.indices).index(at) if at != 0 and at in read.indices else None for at in index]
    unused = iter([axis for axis in range(found.rank) if axis not in order])
    if found.rank != x.rank:
        return None
    axes = [next(unused) if axis is None else axis for axis in order]
    if tuple(found.shape[axis] for axis in axes) != x.shape or any(
        read.indices[axis] != at for axis, at in zip(axes, index, strict=True)
    ):
        return None
    codes, scale, zero_point, grain = found.source
    grain = grain if grain.axis is None else replace(grain, axis=axes.index(grain.axis))
    return Quantized(_permuted(codes, axes), _permuted(scale, axes), zero_point and _permuted(zero_point, axes), grain)


def quantized_input_behind(x: Tensor) -> Quantized | None:
    """If `x` only rearranges codes that have one scale. That and the zero point have no axes."""
    read = _read_behind(x, coordinates(new_variables(x.shape)))
    if read is None or not isinstance(found := read.tensor, Dequantized) or found.source.grain.axis is not None:
        return None
    codes, scale, zero_point, grain = found.source

    def moved(index: Coordinates) -> Coordinates:
        own = _read_behind(x, index)
        assert own is not None
        return own.indices

    def single(parameter: Tensor) -> Tensor:
        return define((), parameter.dtype, lambda _: parameter[[0] * parameter.rank])

    rearranged = codes if x is found else define(x.shape, codes.dtype, lambda index: codes[moved(index)])
    return Quantized(rearranged, single(scale), zero_point and single(zero_point), grain)


def _weight(source: Quantized, dtype: DType, recipe: Recipe) -> Dequantized:
    result = Dequantized(source.codes.shape, dtype)
    result.source, result.is_weight, result.view = source, True, derived_weight(result.shape, dtype, recipe).view
    return result


def _read_behind(x: Tensor, index: Coordinates) -> Read | None:
    value = x[index]
    while isinstance(value, Read) and not any(map(is_computed, value.indices)):
        if isinstance(value.tensor, Dequantized):
            return value if value.tensor.dtype == x.dtype else None
        formula = value.tensor.formula
        if formula is None or not isinstance(formula.body, Read) or value.tensor.dtype != x.dtype:
            break
        value = expanded(value, [value.tensor])
    return None


def _permuted(stored: Tensor, axes: Sequence[int]) -> Tensor:
    assert stored.view is not None
    view = replace(stored.view, strides=tuple(stored.view.strides[axis] for axis in axes))
    return in_view(view, [stored.shape[axis] for axis in axes])
