"""Pack and Unpack. Each element of the result gathers the few fields of the bit stream that overlap it."""

import math
from collections.abc import Callable

import numpy as np

from onnx_gpu.ir.types import numpy_dtype
from onnx_gpu.operators.inputs import HostArray, only_element
from onnx_gpu.operators.quantization import PackingAttributes, packing
from onnx_gpu.operators.shapes import normalize_axis
from onnx_gpu.providers.cuda.registry import operators
from onnx_gpu.providers.cuda.sizes.division import divide
from onnx_gpu.providers.cuda.sizes.polynomial import Index
from onnx_gpu.providers.cuda.values.element_types import UINT8, UINT64
from onnx_gpu.providers.cuda.values.scalars import Scalar, apply, cast, choose, combine_all, value_of, within
from onnx_gpu.providers.cuda.values.tensor import Coordinates, Tensor, define, from_array


@operators.register("Pack")
def pack(x: Tensor, *, axis: int, output_type: int, attributes: PackingAttributes) -> Tensor:
    scheme, axis, word = packing(attributes), normalize_axis(axis, x.rank), numpy_dtype(output_type)

    def element(index: Coordinates) -> Scalar:
        def number(group: Index) -> Scalar:
            first, places = group * scheme.group_size, range(scheme.group_size)
            terms = [_along(x, index, axis, first + place) * scheme.radix**place for place in places]
            return combine_all("add", terms) & ((1 << scheme.width) - 1)

        return cast(_field(number, scheme.width, index[axis], 8 * word.itemsize), word)

    words = scheme.word_count(x.shape[axis], 8 * word.itemsize)
    return define((*x.shape[:axis], words, *x.shape[axis + 1 :]), word, element)


@operators.register("Unpack", host=["count"])
def unpack(x: Tensor, count: HostArray, *, axis: int, attributes: PackingAttributes) -> Tensor:
    scheme, axis, length = packing(attributes), normalize_axis(axis, x.rank), only_element(count, "count")
    scheme.check_word_count(x.shape[axis], length, 8 * x.dtype.itemsize)
    place_values = from_array(scheme.radix ** np.arange(scheme.group_size, dtype=UINT64))

    def element(index: Coordinates) -> Scalar:
        group, place = divide(index[axis], scheme.group_size)
        number = _field(lambda word: _along(x, index, axis, word), 8 * x.dtype.itemsize, group, scheme.width)
        return cast(apply("fmod", number / place_values[[place]], scheme.radix), UINT8)

    return define((*x.shape[:axis], length, *x.shape[axis + 1 :]), UINT8, element)


def _along(x: Tensor, index: Coordinates, axis: int, position: Index) -> Scalar:
    """Zero past the end of the axis."""
    return cast(choose(within(position, x.shape[axis]), x[(*index[:axis], position, *index[axis + 1 :])], 0), UINT64)


def _field(source: Callable[[Index], Scalar], source_width: int, position: Index, width: int) -> Scalar:
    """Of a bit stream that `source` gives in fields of one width, the field at `position` when cut to another."""
    common = math.gcd(source_width, width)
    # Both kinds of field start together once in each period. Counting bits from there keeps the index from overflowing.
    period, rest = divide(position, source_width // common)
    skipped, offset = divide(rest * width, source_width)
    first, shift = period * (width // common) + skipped, value_of(offset, UINT64)
    overlapping = (source_width - common + width - 1) // source_width + 1
    parts = [apply("shift_right", source(first), shift)]
    parts += [apply("shift_left", source(first + at), at * source_width - shift) for at in range(1, overlapping)]
    return combine_all("or", parts) & ((1 << width) - 1)
