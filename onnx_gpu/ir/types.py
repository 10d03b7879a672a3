"""The type of a value: its kind and its element type. Shapes are no part of it."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx
import onnx_ir as ir

STRING: np.dtype[Any] = np.dtype(object)  # string tensors are object arrays of `str`


@dataclass(frozen=True)
class ValueType:
    """`dtype` is a tensor's element type or a map's key type; `element` is what the other kinds contain."""

    kind: Literal["tensor", "seq", "optional", "map"]
    dtype: np.dtype[Any] | None = None
    element: ValueType | None = None

    @property
    def leaf_dtype(self) -> np.dtype[Any]:
        """The element type of the tensors at the bottom."""
        return self.element.leaf_dtype if self.element else np.dtype(self.dtype)

    def __str__(self) -> str:
        """ONNX's spelling, such as `seq(tensor(float))`."""
        parts = [] if self.dtype is None else [dtype_name(self.dtype)]
        parts += [str(self.element)] if self.element else []
        return f"{self.kind}({','.join(parts)})"

    def to_proto(self) -> onnx.TypeProto:
        if self.element is None:
            return onnx.helper.make_tensor_type_proto(onnx_dtype(self.leaf_dtype), None)
        if self.kind == "map":
            return onnx.helper.make_map_type_proto(onnx_dtype(np.dtype(self.dtype)), self.element.to_proto())
        wrap = onnx.helper.make_sequence_type_proto if self.kind == "seq" else onnx.helper.make_optional_type_proto
        return wrap(self.element.to_proto())


@functools.cache
def numpy_dtype(code: int) -> np.dtype[Any]:
    """The numpy type for a `TensorProto.DataType`. Types under a byte wide take a byte for each element."""
    try:
        return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise ValueError(f"{code} is not an ONNX element type") from None


def onnx_dtype(dtype: np.dtype[Any]) -> int:
    return int(onnx.helper.np_dtype_to_tensor_dtype(dtype))


@functools.cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    return str(onnx.TensorProto.DataType.Name(onnx_dtype(dtype))).lower()


def tensor_type(dtype: np.dtype[Any]) -> ValueType:
    return ValueType("tensor", dtype)


def type_from_proto(proto: onnx.TypeProto) -> ValueType | None:
    """None where the type is not stated in full."""
    match proto.WhichOneof("value"):
        case "tensor_type" if proto.tensor_type.elem_type:
            return tensor_type(numpy_dtype(proto.tensor_type.elem_type))
        case "sequence_type" if element := type_from_proto(proto.sequence_type.elem_type):
            return ValueType("seq", element=element)
        case "optional_type" if element := type_from_proto(proto.optional_type.elem_type):
            return ValueType("optional", element=element)
        case "map_type" if element := type_from_proto(proto.map_type.value_type):
            return ValueType("map", numpy_dtype(proto.map_type.key_type), element)
    return None


@functools.cache
def parse_type(text: str) -> ValueType | None:
    """Read a type as schemas spell it. None for kinds that no value here can have, such as sparse tensors."""
    kind, _, inner = text.replace(" ", "").removesuffix(")").partition("(")
    if not inner or kind == "tensor":  # a map's values are spelt as a bare element type
        return tensor_type(numpy_dtype(onnx.TensorProto.DataType.Value((inner or kind).upper())))
    if kind == "map":
        key, _, value = inner.partition(",")
        return ValueType("map", numpy_dtype(onnx.TensorProto.DataType.Value(key.upper())), parse_type(value))
    if kind in ("seq", "optional"):
        return ValueType("seq" if kind == "seq" else "optional", element=parse_type(inner))
    return None


# onnx-ir has no map type, so ours lives in each value's metadata. That wraps a dict, which is faster to ask.


def type_of(value: ir.Value) -> ValueType:
    found: ValueType = value.meta.data["type"]
    return found


def has_type(value: ir.Value) -> bool:
    return "type" in value.meta.data


def set_type(value: ir.Value, value_type: ValueType) -> None:
    value.meta["type"] = value_type
