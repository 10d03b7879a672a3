"""Pack and Unpack, through a plain array of bits."""

import numpy as np

from onnx_gpu.ir.types import numpy_dtype
from onnx_gpu.operators.inputs import only_element
from onnx_gpu.operators.quantization import PackingAttributes, packing
from onnx_gpu.operators.shapes import normalize_axis
from onnx_gpu.operators.sizes import ceil_div
from onnx_gpu.providers.cpu.arrays import Array
from onnx_gpu.providers.cpu.registry import operators


@operators.register("Pack")
def pack(x: Array, *, axis: int, output_type: int, attributes: PackingAttributes) -> Array:
    scheme, axis, word = packing(attributes), normalize_axis(axis, x.ndim), numpy_dtype(output_type)
    rows = np.moveaxis(x, axis, -1)
    group_count = ceil_div(rows.shape[-1], scheme.group_size)
    digits = _in_groups(rows, group_count, scheme.group_size)
    numbers = digits @ scheme.radix ** np.arange(scheme.group_size, dtype=np.uint64)
    stream = _to_bits(numbers, scheme.width)
    words = _from_bits(stream, scheme.word_count(rows.shape[-1], 8 * word.itemsize), 8 * word.itemsize)
    return np.moveaxis(words, -1, axis)


@operators.register("Unpack", host=["count"])
def unpack(x: Array, count: Array, *, axis: int, attributes: PackingAttributes) -> Array:
    scheme, axis, length = packing(attributes), normalize_axis(axis, x.ndim), only_element(count, "count")
    scheme.check_word_count(x.shape[axis], length, 8 * x.itemsize)
    stream = _to_bits(np.moveaxis(x, axis, -1), 8 * x.itemsize)
    numbers = _from_bits(stream, ceil_div(length, scheme.group_size), scheme.width)
    digits = numbers[..., None] // scheme.radix ** np.arange(scheme.group_size, dtype=np.uint64) % scheme.radix
    return np.moveaxis(_ungrouped(digits)[..., :length], -1, axis)


def _in_groups(rows: Array, count: int, size: int) -> Array:
    """Rows are cut, or padded with zeros."""
    fitted = np.zeros((*rows.shape[:-1], count * size), rows.dtype)
    fitted[..., : rows.shape[-1]] = rows[..., : count * size]
    return fitted.reshape(*rows.shape[:-1], count, size)


def _ungrouped(groups: Array) -> Array:
    return groups.reshape(*groups.shape[:-2], groups.shape[-2] * groups.shape[-1])


def _to_bits(numbers: Array, width: int) -> Array:
    as_bytes = np.ascontiguousarray(numbers[..., None]).view(np.uint8)
    return _ungrouped(np.unpackbits(as_bytes, axis=-1, count=width, bitorder="little"))


def _from_bits(stream: Array, count: int, width: int) -> Array:
    as_bytes = np.packbits(_in_groups(stream, count, width), axis=-1, bitorder="little")
    return _in_groups(as_bytes, 1, 8).view("<u8")[..., 0, 0]
