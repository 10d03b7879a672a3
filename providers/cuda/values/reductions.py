"""Reductions over a tensor's axes, and over the small windows of a pool."""

import itertools
import math
from collections.abc import Callable, Sequence

from onnx_gpu.operators.sizes import Size, ceil_div
from onnx_gpu.providers.cuda.sizes.division import unravel
from onnx_gpu.providers.cuda.sizes.interning import interned
from onnx_gpu.providers.cuda.sizes.polynomial import Index, multiply_all
from onnx_gpu.providers.cuda.values.element_types import DType
from onnx_gpu.providers.cuda.values.scalars import Reduction, Scalar, choose, combine_all, identity_of, within
from onnx_gpu.providers.cuda.values.tensor import Coordinates, Tensor, coordinates, define, new_variables

# One block reduces one row. A few long rows would leave most of the GPU idle, so they are reduced piecewise first.
_LONG_ROW = 1 << 15
_FEW_ROWS = 128
_PIECE = 1 << 12

_UNROLLED_TAPS = 27


def reduce(tensor: Tensor, axes: Sequence[int], combine: str) -> Tensor:
    """Combine along `axes`, which keep a size of 1, by "add", "multiply", "maximum" or "minimum".

    The result has the compute type, so that a 16-bit sum is not rounded if it happens to be stored.
    """
    axes = sorted(axes)
    shape = [1 if axis in axes else size for axis, size in enumerate(tensor.shape)]
    extents = [tensor.shape[axis] for axis in axes]
    identity = identity_of(combine, tensor.dtype)

    def element(index: Coordinates, reduced: Sequence[Index]) -> Scalar:
        along = dict(zip(axes, reduced, strict=True))
        return tensor[[along.get(axis, at) for axis, at in enumerate(index)]]

    if tensor.is_empty:
        return define(shape, identity.dtype, lambda _: identity)
    length = math.prod(extents)
    if not (length > _LONG_ROW and math.prod(shape) < _FEW_ROWS):
        return _reduce_rows(shape, extents, combine, element, identity.dtype)

    def element_of_piece(index: Coordinates, reduced: Sequence[Index]) -> Scalar:
        position = index[-1] * _PIECE + reduced[0]
        return choose(within(position, length), element(index[:-1], unravel(position, extents)), identity)

    count = ceil_div(length, _PIECE)
    pieces = _reduce_rows([*shape, count], [_PIECE], combine, element_of_piece, identity.dtype)
    return _reduce_rows(shape, [count], combine, lambda index, reduced: pieces[(*index, *reduced)], identity.dtype)


def _reduce_rows(
    shape: Sequence[Size],
    extents: Sequence[Size],
    combine: str,
    element: Callable[[Coordinates, Coordinates], Scalar],
    dtype: DType,
) -> Tensor:
    result = Tensor(shape, dtype)
    return result.define(lambda index: _reduction(extents, combine, lambda at: element(index, at), result))


def reduce_window(extents: Sequence[Size], combine: str, element: Callable[[Coordinates], Scalar]) -> Scalar:
    """Combine `element` over a window, within one thread. The window must not be empty."""
    taps = multiply_all(extents)
    if isinstance(taps, int) and taps <= _UNROLLED_TAPS:
        return combine_all(combine, [element(tap) for tap in itertools.product(*map(range, extents))])
    return _reduction(extents, combine, element, origin=None)


def _reduction(
    extents: Sequence[Size], combine: str, element: Callable[[Coordinates], Scalar], origin: Tensor | None
) -> Scalar:
    variables = new_variables(extents)
    body = element(coordinates(variables))
    over = tuple(variable for variable in variables if variable is not None)
    return interned(Reduction, combine, body, over, origin) if over else body
