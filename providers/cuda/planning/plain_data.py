"""Takes a plan to bytes and back. It knows only numbers, text, arrays, containers, records and expressions of sizes.

The bytes are compressed JSON: a list of rows, each a literal, or a kind and then the numbers of earlier rows. An object
that is used twice has one row. Reading imports nothing, and makes only the CUDA provider's own records.
"""

import dataclasses
import enum
import functools
import json
import sys
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnx_gpu.providers.cuda.sizes.interning import interned
from onnx_gpu.providers.cuda.sizes.polynomial import Atom, Polynomial, Symbol, add_all, multiply_all
from onnx_gpu.providers.cuda.values.scalars import Scalar

_LITERALS = frozenset([type(None), bool, int, float, str])
_OUR_MODULES = "onnx_gpu.providers.cuda.", "onnx_gpu.ir.", "onnx_gpu.operators."


class NotPlainData(TypeError):
    pass


def to_bytes(root: object, known: Sequence[object] = ()) -> bytes:
    """Objects that are `known`, such as the model's weights, are only named by their position there."""
    rows: list[object] = []
    by_content: dict[object, int] = {}
    by_identity = {id(each): (at, each) for at, each in enumerate(known)}  # held, so that no address is used again

    def add(value: Any) -> int:
        kind: Any = type(value)
        content: object = None
        if kind in _LITERALS:
            row, content = value, (kind, value.hex() if kind is float else value)
        elif seen := by_identity.get(id(value)):
            return seen[0]
        else:
            name, *parts = _taken_apart(value)
            row = name, *map(add, parts)
            if kind.__eq__ is not object.__eq__:  # so two that are alike may become one
                content = row
        if (number := by_content.get(content)) is None:
            number = len(known) + len(rows)
            rows.append(row)
            if content:
                by_content[content] = number
        by_identity[id(value)] = number, value
        return number

    rows.append(("tuple", add(root)))
    return zlib.compress(json.dumps(rows, separators=(",", ":")).encode(), 1)


def from_bytes(content: bytes, known: Sequence[object] = ()) -> Any:
    made: list[Any] = list(known)
    for row in json.loads(zlib.decompress(content)):
        made.append(_maker(row[0])(*map(made.__getitem__, row[1:])) if type(row) is list else row)
    return made[-1][0]


def _taken_apart(value: Any) -> tuple[Any, ...]:
    kind = type(value)
    if kind is tuple or kind is list:
        return kind.__name__, *value
    if kind is Polynomial:
        return "polynomial", *value.terms.items()
    if kind is dict:
        return "dict", *value.items()
    if kind is frozenset:
        return "frozenset", *sorted(value, key=repr)
    if kind is bytes:
        return "bytes", value.hex()
    if kind is Symbol:
        return "symbol", value.position, value.example
    if isinstance(value, np.dtype):
        return "dtype", value.name
    if kind is np.ndarray:
        return "array", value.dtype, value.shape, tuple(value.flat) if value.dtype == object else value.tobytes()
    if isinstance(value, np.generic):
        return "scalar", np.asarray(value)
    _maker(name := f"{kind.__module__}:{kind.__qualname__}")  # which refuses what could not be read
    if isinstance(value, tuple):
        return name, *value
    if isinstance(value, enum.Enum):
        return name, value.value
    if dataclasses.is_dataclass(kind):
        return name, *map(value.__getattribute__, _field_names(name))
    if hasattr(value, "interned_as"):
        return name, *value.interned_as[1]
    raise NotPlainData(f"{value!r} is not plain data")


def _array(dtype: np.dtype[Any], shape: tuple[int, ...], content: Any) -> np.ndarray[Any, Any]:
    array = (np.array(content, object) if dtype.hasobject else np.frombuffer(content, dtype)).reshape(shape)
    array.flags.writeable = False
    return array


_MAKERS: dict[str, Callable[..., Any]] = {
    "tuple": lambda *parts: parts,
    "list": lambda *parts: list(parts),
    "dict": lambda *items: dict(items),
    "frozenset": lambda *parts: frozenset(parts),
    "bytes": bytes.fromhex,
    "dtype": np.dtype,
    "array": _array,
    "scalar": lambda array: array[()],
    "symbol": Symbol,
    "polynomial": lambda *terms: add_all(multiply_all([n, *map(Atom.as_index, atoms)]) for atoms, n in terms),
}


@functools.cache
def _maker(name: str) -> Callable[..., Any]:
    if name in _MAKERS:
        return _MAKERS[name]
    kind = _our_class(name)
    make: Callable[..., Any] = kind
    if issubclass(kind, tuple | enum.Enum):
        return make
    if dataclasses.is_dataclass(kind):
        names = _field_names(name)
        return lambda *values: make(**dict(zip(names, values, strict=True)))
    if issubclass(kind, Atom | Scalar):
        return functools.partial(interned, kind)
    raise NotPlainData(f"a {name} is not plain data")


@functools.cache
def _field_names(name: str) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(_our_class(name)) if field.init)


def _our_class(name: str) -> Any:
    module, _, attribute = name.partition(":")
    kind = getattr(sys.modules.get(module), attribute, None)
    if not (isinstance(kind, type) and kind.__module__ == module and module.startswith(_OUR_MODULES)):
        raise NotPlainData(f"a {name} is not plain data")
    return kind
