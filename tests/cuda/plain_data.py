"""Takes a plan to JSON and back. It knows only numbers, text, arrays, containers, records and expressions of sizes."""

import dataclasses
import importlib
import json

import numpy as np

from onnx_gpu.providers.cuda.sizes.interning import interned
from onnx_gpu.providers.cuda.sizes.polynomial import Polynomial, Symbol, add_all, multiply_all

_CONTAINERS = {"tuple": tuple, "frozenset": frozenset, "dict": dict}


def to_json(root):
    """A list of rows, each a kind and then numbers of earlier rows. An object that is used twice has one row."""
    rows, seen = [], {}

    def add(value):
        key = (type(value), value) if type(value) in (int, str, bool, Polynomial) else id(value)
        if key not in seen:
            if value is None or type(value) in (bool, int, float, str):
                row = ["literal", value]
            else:
                kind, *parts = _taken_apart(value)
                row = [kind, *map(add, parts)]
            seen[key] = rows_by_text.setdefault(json.dumps(row), len(rows)) if _is_value(value) else len(rows), value
            if seen[key][0] == len(rows):
                rows.append(row)
        return seen[key][0]

    rows_by_text = {}
    add(root)
    return json.dumps(rows)


def from_json(text):
    made = []
    for kind, *parts in json.loads(text):
        made.append(parts[0] if kind == "literal" else _put_together(kind, [made[at] for at in parts]))
    return made[-1]


def _is_value(value):
    """Whether two that are alike may become one."""
    return type(value).__eq__ is not object.__eq__


def _taken_apart(value):
    kind = type(value)
    if kind in _CONTAINERS.values():
        return kind.__name__, *(value.items() if kind is dict else sorted(value) if kind is frozenset else value)
    if kind is bytes:
        return "bytes", value.hex()
    if isinstance(value, np.dtype):
        return "dtype", value.name
    if isinstance(value, np.ndarray):
        return "array", value.dtype, value.shape, tuple(value.flat) if value.dtype == object else value.tobytes()
    if isinstance(value, np.generic):
        return "scalar", np.asarray(value)
    if kind is Polynomial:
        return "polynomial", *value.terms.items()
    if kind is Symbol:
        return "symbol", value.position, value.example
    if kind.__module__.startswith("onnx_gpu."):
        name = f"{kind.__module__}:{kind.__name__}"
        if isinstance(value, tuple):
            return "record", name, *value
        if dataclasses.is_dataclass(value):
            return "record", name, *(getattr(value, field.name) for field in dataclasses.fields(value))
        if hasattr(value, "interned_as"):
            return "expression", name, *value.interned_as[1]
    raise TypeError(f"a {kind.__module__}.{kind.__name__} is not plain data")


def _put_together(kind, parts):
    match kind, parts:
        case "bytes", [digits]:
            return bytes.fromhex(digits)
        case "dtype", [name]:
            return np.dtype(name)
        case "array", [dtype, shape, content]:
            return (np.array(content, object) if dtype.hasobject else np.frombuffer(content, dtype)).reshape(shape)
        case "scalar", [array]:
            return array[()]
        case "polynomial", terms:
            return add_all(multiply_all([factor, *(atom.as_index() for atom in atoms)]) for atoms, factor in terms)
        case "symbol", [position, example]:
            return Symbol(position, example)
        case "record" | "expression", [name, *fields]:
            module, _, attribute = name.partition(":")
            make = getattr(importlib.import_module(module), attribute)
            return make(*fields) if kind == "record" else interned(make, *fields)
    return _CONTAINERS[kind](parts)
