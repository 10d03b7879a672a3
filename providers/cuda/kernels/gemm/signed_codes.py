"""Unsigned codes as signed ones. They and their zero points are lowered by 128, which leaves the differences alone."""

from onnx_gpu.providers.cuda.values.element_types import INT32, UINT8, DType
from onnx_gpu.providers.cuda.values.recipes import Derived
from onnx_gpu.providers.cuda.values.scalars import Read, Scalar, cast
from onnx_gpu.providers.cuda.values.tensor import Tensor

UNSIGNED_OFFSET = 128


def is_centered(zero_points: Tensor) -> bool:
    """Whether they are known to be 0 once they are lowered."""
    center = UNSIGNED_OFFSET if zero_points.dtype == UINT8 else 0
    while zero_points.is_lazy and zero_points.formula and isinstance(zero_points.formula.body, Read):
        zero_points = zero_points.formula.body.tensor
    recipe = zero_points.view.buffer.recipe if zero_points.view else None
    return recipe is not None and bool((recipe.make() == center).all())


def lowered(code: Scalar, dtype: DType) -> Scalar:
    return cast(code, INT32) - UNSIGNED_OFFSET if dtype == UINT8 else cast(code, INT32)


def signed_recipe(codes: Derived, dtype: DType) -> Derived:
    return Derived("less_128", (codes,)) if dtype == UINT8 else codes
