"""Decodes a node's attributes into plain Python values."""

import functools
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_gpu.ir.types import STRING, type_from_proto
from onnx_gpu.operators.schemas import find_schema


def decode_attributes(node: ir.Node) -> dict[str, Any]:
    """The node's attributes over its schema's defaults: numbers, `str`, tuples of them, arrays, graphs and types."""
    given = {name: _decode(attribute) for name, attribute in node.attributes.data.items()}
    return _defaults(node.domain, node.op_type, node.version or 0) | given


def tensor_to_array(tensor: ir.TensorProtocol) -> NDArray[Any]:
    if tensor.dtype != ir.DataType.STRING:
        return tensor.numpy()
    texts = [_text(item) for item in tensor.string_data()]  # type: ignore[attr-defined]
    return np.array(texts, STRING).reshape(tensor.shape.numpy())


@functools.cache
def _defaults(domain: str, op_type: str, opset: int) -> dict[str, Any]:
    schema = find_schema(domain, op_type, opset)
    return {
        name: _decode(ir.serde.deserialize_attribute(attribute.default_value))
        for name, attribute in (schema.attributes.items() if schema else ())
        if attribute.default_value.type != onnx.AttributeProto.UNDEFINED
    }


def _decode(attribute: ir.Attr) -> Any:
    match attribute.type:
        case ir.AttributeType.STRING:
            return _text(attribute.value)
        case ir.AttributeType.STRINGS:
            return tuple(map(_text, attribute.value))
        case ir.AttributeType.INTS | ir.AttributeType.FLOATS:
            return tuple(attribute.value)
        case ir.AttributeType.TENSOR:
            return tensor_to_array(attribute.value)
        case ir.AttributeType.TYPE_PROTO:
            return type_from_proto(ir.serde.serialize_type(attribute.value.type))
    return attribute.value


def _text(value: str | bytes) -> str:
    return value if isinstance(value, str) else value.decode(errors="surrogateescape")
