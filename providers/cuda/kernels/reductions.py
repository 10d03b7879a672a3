"""Reductions as formulas: over axes, which fusion turns into row kernels, and over the small windows of a pool."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from onnx_gpu.operators.sizes import Size, ceil_div
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.kernels.candidates import Candidate, build_first, ranked
from onnx_gpu.providers.cuda.sizes.division import unravel
from onnx_gpu.providers.cuda.sizes.interning import interned
from onnx_gpu.providers.cuda.sizes.polynomial import multiply_all
from onnx_gpu.providers.cuda.values.scalars import Reduction, Scalar, choose, combine_all, identity_of, within
from onnx_gpu.providers.cuda.values.tensor import Coordinates, Tensor, coordinates, define, new_variables

_CHUNK = 1 << 12
_LONG_ROW = 8 * _CHUNK
_UNROLLED_TAPS = 27


class _Rows(NamedTuple):
    """For each index of `shape`, a row of `extents` to be combined. `element` takes an index of each."""

    shape: Sequence[Size]
    extents: Sequence[Size]
    combine: str
    identity: Scalar
    element: Callable[[Coordinates, Coordinates], Scalar]


def reduce(combine: str, tensor: Tensor, axes: Sequence[int], builder: Builder) -> Tensor:
    """Combine along `axes`, which keep a size of 1, by "add", "multiply", "maximum" or "minimum".

    The result has the compute type, so that a 16-bit sum is not rounded if it happens to be stored.
    """
    axes = sorted(axes)
    shape = [1 if axis in axes else size for axis, size in enumerate(tensor.shape)]
    identity = identity_of(combine, tensor.dtype)

    def element(index: Coordinates, reduced: Coordinates) -> Scalar:
        along = dict(zip(axes, reduced, strict=True))
        return tensor[[along.get(axis, at) for axis, at in enumerate(index)]]

    if tensor.is_empty:
        return define(shape, identity.dtype, lambda _: identity)
    assert builder.node is not None
    rows = _Rows(shape, [tensor.shape[axis] for axis in axes], combine, identity, element)
    return build_first(ranked(CANDIDATES, rows, builder.node, builder), rows, builder)


def _whole(rows: _Rows, builder: Builder) -> Tensor:
    result = Tensor(rows.shape, rows.identity.dtype)
    result.candidates = builder.candidates
    return result.define(
        lambda index: _reduction(rows.extents, rows.combine, lambda at: rows.element(index, at), result)
    )


def _split(rows: _Rows, builder: Builder) -> Tensor:
    """Reduces each chunk of a row, and then the chunks' results."""
    length = math.prod(rows.extents)
    count = ceil_div(length, _CHUNK)

    def element(index: Coordinates, reduced: Coordinates) -> Scalar:
        at = index[-1] * _CHUNK + reduced[0]
        return choose(within(at, length), rows.element(index[:-1], unravel(at, rows.extents)), rows.identity)

    chunks = _whole(rows._replace(shape=[*rows.shape, count], extents=[_CHUNK], element=element), builder)
    return _whole(rows._replace(extents=[count], element=lambda index, reduced: chunks[(*index, *reduced)]), builder)


def _may_have_chunks(rows: _Rows, builder: Builder) -> bool:
    return not isinstance(length := math.prod(rows.extents), int) or length > _CHUNK


def _leaves_the_card_idle(rows: _Rows, builder: Builder) -> bool:
    """One block reduces one row."""
    return math.prod(rows.extents) > _LONG_ROW and math.prod(rows.shape) < builder.target.wave


CANDIDATES = (
    Candidate("split_reduction", _may_have_chunks, _split, _leaves_the_card_idle),
    Candidate("row_reduction", lambda rows, builder: True, _whole),
)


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
