"""One tensor's elements, to and from the protocol's two forms. A bad tensor raises ValueError with the cause."""

import itertools
import math
import struct
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from onnx_gpu.ir.python_values import Unrepresentable, to_array
from onnx_gpu.serve.refusal import quoted
from onnx_gpu.serve.signature import TensorSpec

Array: TypeAlias = NDArray[Any]

_LENGTH = struct.Struct("<I")
# By numpy's kind. The rest are floats.
_JSON_TYPES: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "O": {str}}


def from_binary(raw: bytes, spec: TensorSpec, shape: tuple[int, ...]) -> Array:
    """The caller has checked the length, except for strings."""
    if spec.datatype == "BYTES":
        return np.array(_split_strings(raw, math.prod(shape)), spec.dtype).reshape(shape)
    if spec.datatype == "BOOL":
        return np.ndarray(shape, np.uint8, raw).astype(bool)  # numpy assumes that a bool's byte is 0 or 1
    return np.ndarray(shape, spec.dtype, raw)


def to_binary(array: Array) -> bytes:
    if not array.dtype.hasobject:
        return array.tobytes()
    encoded = (text.encode(errors="surrogateescape") for text in array.flat)
    return b"".join(_LENGTH.pack(len(each)) + each for each in encoded)


def from_json(data: object, spec: TensorSpec, shape: tuple[int, ...]) -> Array:
    """The data is a flat list, or is nested as the shape is."""
    if type(data) is not list:
        raise ValueError(f"its data must be a list, not {quoted(data)}")
    values: list[Any] = data
    if values and type(values[0]) is list:
        for size in shape[1:]:
            if any(type(row) is not list or len(row) != size for row in values):
                raise ValueError(f"its data is nested, but not as shape {list(shape)}")
            values = list(itertools.chain.from_iterable(values))
    if len(values) != math.prod(shape):
        raise ValueError(f"shape {list(shape)} needs {math.prod(shape)} values, and its data has {len(values)}")
    allowed = _JSON_TYPES.get(spec.dtype.kind, {int, float})
    if not allowed.issuperset(map(type, values)):
        wrong = next(value for value in values if type(value) not in allowed)
        if int in allowed and type(wrong) is float and not -(2**63) < wrong < 2**64 and math.isfinite(wrong):
            raise _out_of_range(spec, wrong)  # orjson reads an integer beyond 64 bits as a float
        raise ValueError(f"{quoted(wrong)} is no {spec.datatype} value")
    if spec.dtype.hasobject:
        _check_unicode(values, "a string in its data has a lone surrogate")
    try:
        return to_array(values, spec.dtype).reshape(shape)
    except Unrepresentable as number:
        raise _out_of_range(spec, number) from None


def to_json(array: Array) -> Array | list[Any]:
    """Flat. An array where orjson can write it, and a list for strings and for numbers that are not finite."""
    flat = np.ascontiguousarray(array).reshape(-1)
    if flat.dtype.kind in "biu":
        return flat
    if flat.dtype.hasobject:
        return _check_unicode(flat.tolist(), "it has a string that is not UTF-8; ask for it as binary data")
    flat = flat.astype(np.float32) if flat.itemsize == 2 else flat
    return flat if np.isfinite(flat).all() else flat.tolist()


def _out_of_range(spec: TensorSpec, number: object) -> ValueError:
    return ValueError(f"its data has a value outside the range of {spec.datatype}: {number}")


def _check_unicode(texts: list[str], problem: str) -> list[str]:
    try:
        "".join(texts).encode()
    except UnicodeEncodeError:
        raise ValueError(problem) from None
    return texts


def _split_strings(raw: bytes, count: int) -> list[str]:
    texts, end = [], 0
    for position in range(count):
        start = end + _LENGTH.size
        if start > len(raw) or (end := start + _LENGTH.unpack_from(raw, end)[0]) > len(raw):
            raise ValueError(f"its {len(raw)} bytes end within string {position + 1} of {count}")
        texts.append(raw[start:end].decode(errors="surrogateescape"))
    if end != len(raw):
        raise ValueError(f"{len(raw) - end} bytes follow its {count} strings")
    return texts
