"""Turns every way that a model stores a tensor into a numpy array."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_gpu.errors import InvalidGraph
from onnx_gpu.ir.editing import GraphEdit
from onnx_gpu.ir.limits import MAX_ELEMENTS, MAX_RANK, MAX_SPARSE_BYTES
from onnx_gpu.ir.structure import all_graphs, describe, is_operator, make_constant, new_constant, reader_count
from onnx_gpu.ir.types import STRING, numpy_dtype
from onnx_gpu.model.external_data import ExternalData
from onnx_gpu.operators.attributes import decode_attributes, tensor_to_array

_CONSTANT_DTYPES: dict[ir.AttributeType, Any] = {
    ir.AttributeType[kind]: dtype
    for single, dtype in (("FLOAT", np.float32), ("INT", np.int64), ("STRING", STRING))
    for kind in (single, single + "S")
}
_DATA_FIELDS = ("float_data", "int32_data", "int64_data", "double_data", "uint64_data")


def lift_constants(graph: ir.Graph, external_data: ExternalData) -> dict[str, NDArray[Any]]:
    """Make constants of initializers and Constant nodes. Returns the initializers that are inputs, and so are not."""
    defaults = {}
    for nested in all_graphs(graph):
        for name, value in list(nested.initializers.items()):
            assert value.const_value is not None
            if value.is_graph_input():
                if nested is graph:
                    defaults[name] = _read(value.const_value, external_data)
            elif reader_count(value):  # the data of any other may be damaged or missing
                make_constant(value, _read(value.const_value, external_data))
            value.const_value = None
        nested.initializers.clear()
        with GraphEdit(nested) as edit:
            for node in nested:
                if is_operator(node, "Constant"):
                    array = _constant_value(node, external_data)
                    edit.replace(node.outputs[0], new_constant(node.outputs[0].name, array))
                    edit.remove(node)
                else:
                    _read_tensor_attributes(node, external_data)
    return defaults


def _read(tensor: ir.TensorProtocol, external_data: ExternalData) -> NDArray[Any]:
    _check_shape(tensor.name, tensor.shape.numpy())
    if isinstance(tensor, ir.serde.TensorProtoTensor):
        proto = tensor.raw
        # onnx-ir would make up zeros.
        if tensor.size and not proto.HasField("raw_data") and not any(getattr(proto, name) for name in _DATA_FIELDS):
            raise InvalidGraph(f"tensor {tensor.name!r} has the shape {list(proto.dims)}, but no data")
    try:
        return external_data.read(tensor) if isinstance(tensor, ir.ExternalTensor) else tensor_to_array(tensor)
    except (ValueError, TypeError, AssertionError) as error:  # onnx-ir asserts that the data is in the right field
        raise InvalidGraph(f"the data of tensor {tensor.name!r} does not fit its shape and type: {error}") from error


def _check_shape(name: str | None, shape: Sequence[int]) -> None:
    if len(shape) > MAX_RANK:
        raise InvalidGraph(f"tensor {name!r} has rank {len(shape):,}, and the limit is {MAX_RANK}")
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise InvalidGraph(f"tensor {name!r} has the shape {list(shape)}, which no tensor can have")


def _constant_value(node: ir.Node, external_data: ExternalData) -> NDArray[Any]:
    """As in onnxruntime, it is the first attribute, whatever that is called."""
    if not node.attributes or len(node.outputs) != 1:
        raise InvalidGraph(f"{describe(node)} must have an attribute, and exactly one output")
    name, attribute = next(iter(node.attributes.items()))
    if attribute.type == ir.AttributeType.TENSOR:
        return _read(attribute.value, external_data)
    dtype = _CONSTANT_DTYPES.get(attribute.type)
    if dtype is None:
        raise InvalidGraph(f"{describe(node)} cannot have an attribute {name!r} of type {attribute.type}")
    return np.array(decode_attributes(node)[name], dtype)


def _read_tensor_attributes(node: ir.Node, external_data: ExternalData) -> None:
    """Left alone, one would keep the whole parsed file in memory, or be read by onnx-ir without our path checks."""
    for name, attribute in list(node.attributes.items()):
        if attribute.type == ir.AttributeType.TENSOR:
            node.attributes[name] = ir.AttrTensor(name, _in_memory(attribute.value, external_data))
        elif attribute.type == ir.AttributeType.TENSORS:
            node.attributes[name] = ir.AttrTensors(name, [_in_memory(each, external_data) for each in attribute.value])


def _in_memory(tensor: ir.TensorProtocol, external_data: ExternalData) -> ir.TensorProtocol:
    array = _read(tensor, external_data)
    return tensor if array.dtype == STRING else ir.Tensor(array)


def densify_sparse_tensors(bodies: Sequence[onnx.GraphProto | onnx.FunctionProto]) -> None:
    """onnx-ir reads no sparse tensor, so this works on the protobuf."""
    graphs = [body for body in bodies if isinstance(body, onnx.GraphProto)]
    constants = (node for graph in graphs for node in graph.node if node.op_type == "Constant")
    attributes = [attribute for node in constants for attribute in node.attribute if attribute.name == "sparse_value"]
    stored = [sparse for graph in graphs for sparse in graph.sparse_initializer]
    if sum(map(_dense_bytes, [*stored, *(attribute.sparse_tensor for attribute in attributes)])) > MAX_SPARSE_BYTES:
        raise InvalidGraph(f"the model's sparse tensors take over {MAX_SPARSE_BYTES:,} bytes, which is the limit")
    for graph in graphs:
        graph.initializer.extend(map(_densify, graph.sparse_initializer))
        del graph.sparse_initializer[:]
    for attribute in attributes:
        attribute.CopyFrom(onnx.helper.make_attribute("value", _densify(attribute.sparse_tensor)))


def _dense_bytes(sparse: onnx.SparseTensorProto) -> int:
    for each in sparse, sparse.values, sparse.indices:
        _check_shape(sparse.values.name, each.dims)
    try:
        return math.prod(sparse.dims) * numpy_dtype(sparse.values.data_type).itemsize
    except ValueError as error:
        raise InvalidGraph(f"sparse tensor {sparse.values.name!r} cannot be read: {error}") from error


def _densify(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    try:
        if onnx.TensorProto.EXTERNAL in (sparse.values.data_location, sparse.indices.data_location):
            raise ValueError("its data is external")
        values, indices = onnx.numpy_helper.to_array(sparse.values), onnx.numpy_helper.to_array(sparse.indices)
        dense = np.full(math.prod(sparse.dims), "" if values.dtype == STRING else 0, values.dtype)
        dense[np.ravel_multi_index(tuple(indices.T), tuple(sparse.dims)) if indices.ndim == 2 else indices] = values
        return onnx.numpy_helper.from_array(dense.reshape(sparse.dims), sparse.values.name)
    except (ValueError, IndexError, TypeError, KeyError) as error:
        raise InvalidGraph(f"sparse tensor {sparse.values.name!r} cannot be read: {error}") from error
