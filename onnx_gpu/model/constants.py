"""Turns every way that a model stores a tensor into a numpy array."""

import math
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_gpu import errors
from onnx_gpu.errors import InvalidGraph
from onnx_gpu.graph.structure import (
    all_graphs,
    describe,
    is_operator,
    make_constant,
    new_constant,
    remove_node,
    replace_value,
)
from onnx_gpu.graph.types import STRING
from onnx_gpu.model.external_data import ExternalData
from onnx_gpu.operators.attributes import decode_attributes, tensor_to_array

_CONSTANT_ATTRIBUTES: dict[tuple[str, ir.AttributeType], Any] = {
    (f"value_{kind.lower()}", ir.AttributeType[kind]): dtype
    for single, dtype in (("FLOAT", np.float32), ("INT", np.int64), ("STRING", STRING))
    for kind in (single, single + "S")
}


def lift_constants(graph: ir.Graph, external_data: ExternalData) -> dict[str, NDArray[Any]]:
    """Make constants of initializers and Constant nodes. Returns the initializers that are inputs, and so are not."""
    defaults = {}
    for nested in all_graphs(graph):
        for name, value in list(nested.initializers.items()):
            assert value.const_value is not None
            array = _read(value.const_value, external_data)
            if not value.is_graph_input():
                make_constant(value, array)
            elif nested is graph:
                defaults[name] = array
            value.const_value = None
        nested.initializers.clear()
        for node in nested:
            if is_operator(node, "Constant"):
                array = _constant_value(node, external_data)
                replace_value(node.outputs[0], new_constant(node.outputs[0].name, array))
                remove_node(node)
            else:
                _read_tensor_attributes(node, external_data)
    return defaults


def _read(tensor: ir.TensorProtocol, external_data: ExternalData) -> NDArray[Any]:
    if isinstance(tensor.raw, onnx.TensorProto) and tensor.raw.HasField("segment"):
        raise errors.NotImplemented(f"tensor {tensor.name!r} is stored in segments, which is not supported")
    try:
        return external_data.read(tensor) if isinstance(tensor, ir.ExternalTensor) else tensor_to_array(tensor)
    except (ValueError, TypeError, AssertionError) as error:  # onnx-ir asserts that the data is in the right field
        raise InvalidGraph(f"the data of tensor {tensor.name!r} does not fit its shape and type: {error}") from error


def _constant_value(node: ir.Node, external_data: ExternalData) -> NDArray[Any]:
    if len(node.attributes) != 1 or len(node.outputs) != 1:
        raise InvalidGraph(f"{describe(node)} must have exactly one attribute and one output")
    ((name, attribute),) = node.attributes.items()
    if attribute.type == ir.AttributeType.TENSOR:
        return _read(attribute.value, external_data)
    dtype = _CONSTANT_ATTRIBUTES.get((name, attribute.type))
    if dtype is None:
        raise InvalidGraph(f"{describe(node)} cannot have an attribute {name!r} of type {attribute.type}")
    return np.array(decode_attributes(node)[name], dtype)


def _read_tensor_attributes(node: ir.Node, external_data: ExternalData) -> None:
    """Left alone, one would keep the whole parsed file in memory, or be read by onnx-ir without our path checks."""
    for name, attribute in list(node.attributes.items()):
        if _is_numeric_tensor(attribute):
            node.attributes[name] = ir.AttrTensor(name, ir.Tensor(_read(attribute.value, external_data)))


def _is_numeric_tensor(attribute: ir.Attr) -> bool:
    return attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype != ir.DataType.STRING


def densify_sparse_tensors(graph: onnx.GraphProto) -> None:
    """onnx-ir reads no sparse tensor, so this works on the protobuf."""
    graph.initializer.extend(map(_densify, graph.sparse_initializer))
    del graph.sparse_initializer[:]
    for node in graph.node:
        for attribute in node.attribute:
            if node.op_type == "Constant" and attribute.name == "sparse_value":
                attribute.CopyFrom(onnx.helper.make_attribute("value", _densify(attribute.sparse_tensor)))


def _densify(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    try:
        if onnx.TensorProto.EXTERNAL in (sparse.values.data_location, sparse.indices.data_location):
            raise ValueError("its data is external")
        values, indices = onnx.numpy_helper.to_array(sparse.values), onnx.numpy_helper.to_array(sparse.indices)
        dense = np.full(math.prod(sparse.dims), "" if values.dtype == STRING else 0, values.dtype)
        dense[np.ravel_multi_index(tuple(indices.T), tuple(sparse.dims)) if indices.ndim == 2 else indices] = values
    except (ValueError, IndexError, TypeError) as error:
        raise InvalidGraph(f"sparse tensor {sparse.values.name!r} cannot be read: {error}") from error
    return onnx.numpy_helper.from_array(dense.reshape(sparse.dims), sparse.values.name)
