"""Weights that the host derives from the model's, as it uploads them."""

from collections.abc import Sequence
from dataclasses import replace

from onnx_gpu.operators.sizes import Size
from onnx_gpu.providers.cuda.sizes.polynomial import multiply_all
from onnx_gpu.providers.cuda.values.element_types import DType
from onnx_gpu.providers.cuda.values.memory import Buffer, View
from onnx_gpu.providers.cuda.values.recipes import Array, Derived, Recipe
from onnx_gpu.providers.cuda.values.scalars import Read
from onnx_gpu.providers.cuda.values.tensor import Tensor, in_buffer, in_view


def derived_weight(shape: Sequence[Size], dtype: DType, recipe: Recipe, order: Sequence[int] | None = None) -> Tensor:
    """A constant that is padded, joined or converted from others. The recipe gives its axes in `order`."""
    return in_buffer(Buffer("weight", dtype, multiply_all(shape), recipe=recipe), shape, order)


def recipe_of(weight: Tensor, order: Sequence[int] | None = None) -> Derived:
    assert weight.view is not None
    return weight.view.recipe(weight.shape, order)


def constant_behind(tensor: Tensor) -> Array | None:
    """The weight that a tensor rearranges, or takes some of."""
    while tensor.is_lazy and tensor.formula and isinstance(tensor.formula.body, Read):
        tensor = tensor.formula.body.tensor
    recipe = tensor.view.buffer.recipe if tensor.view else None
    return recipe.make() if recipe else None


def is_all(tensor: Tensor, value: int) -> bool:
    """Whether every element is known to be `value`."""
    return (array := constant_behind(tensor)) is not None and bool((array == value).all())


def as_data(tensor: Tensor) -> Tensor:
    """A constant that kernels load, so that layers which differ only in its value share their kernels."""
    view = tensor.view
    if view is None or view.buffer.kind != "weight" or view.buffer.is_data:
        return tensor
    return in_view(replace(view, buffer=replace(view.buffer, is_data=True)), tensor.shape)


def repacked(tensor: Tensor, view: View, order: Sequence[int]) -> Tensor | None:
    """A weight in another layout."""
    if view.buffer.kind != "weight" or not all(isinstance(n, int) for n in (view.offset, *view.strides, *tensor.shape)):
        return None
    return derived_weight(tensor.shape, view.buffer.dtype, view.recipe(tensor.shape, order), order)
