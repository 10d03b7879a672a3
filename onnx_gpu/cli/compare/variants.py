"""Edited copies of a model: with other outputs, or with one node only."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_gpu.cli.compare.differences import HALF_TYPES, count_not_finite
from onnx_gpu.graph.resolve import resolve
from onnx_gpu.ir.structure import constant_of, present_outputs, values_read
from onnx_gpu.ir.types import has_type, onnx_dtype, type_of
from onnx_gpu.model.loader import ModelFile


class Node(NamedTuple):
    """One of the outermost graph, as the file has it. Constants are not among what it `reads`."""

    name: str
    op_type: str
    reads: tuple[str, ...]
    outputs: tuple[str, ...]
    has_not_finite_constant: bool


class Variants:
    def __init__(self, path: Path) -> None:
        model = ModelFile(path).load()
        self.inputs, self.overridable = model.inputs, model.overridable
        self.outputs = list(dict.fromkeys(argument.name for argument in model.outputs))
        self._proto = onnx.ModelProto.FromString(path.read_bytes())
        read = {node: values_read(node) for node in model.graph}
        self._nodes = [
            Node(
                node.name or "",
                node.op_type,
                tuple(value.name or "" for value in values if constant_of(value) is None),
                tuple(value.name or "" for value in present_outputs(node)),
                any(map(count_not_finite, [*map(constant_of, values), *_tensor_attributes(node)])),
            )
            for node, values in read.items()
        ]
        resolve(model, is_claimed=lambda node: True)
        produced = (value for node in read for value in node.outputs if has_type(value))
        self._dtypes = {value.name: type_of(value).leaf_dtype for value in produced}
        computed = (value for node in model.graph.all_nodes() for value in node.outputs if has_type(value))
        self.half_types = HALF_TYPES.intersection(type_of(value).leaf_dtype.name for value in computed)

    def has_numpy_type(self, name: str) -> bool:
        return name not in self._dtypes or self._dtypes[name].type.__module__ == "numpy"

    def nodes_behind(self, names: Collection[str]) -> list[Node]:
        """In an order that they can run in, each with only those of its outputs that matter."""
        wanted, found = set(names), []
        for node in reversed(self._nodes):
            if outputs := tuple(name for name in node.outputs if name in wanted):
                found.append(node._replace(outputs=outputs))
                wanted.update(node.reads)
        return found[::-1]

    def with_outputs(self, names: Sequence[str]) -> bytes:
        model = self._copy()
        _set_outputs(model.graph, names)
        return bytes(model.SerializeToString())

    def of_one_node(self, node: Node, inputs: Mapping[str, NDArray[Any]]) -> bytes:
        model = self._copy()
        graph = model.graph
        for position, each in reversed(list(enumerate(graph.node))):
            if each.op_type != "Constant" and node.outputs[0] not in each.output:
                del graph.node[position]
        stored = {tensor.name for tensor in graph.initializer}
        for position, value in reversed(list(enumerate(graph.input))):
            if value.name not in stored or value.name in inputs:
                del graph.input[position]
        graph.input.extend(
            onnx.helper.make_tensor_value_info(name, onnx_dtype(array.dtype), array.shape)
            for name, array in inputs.items()
        )
        _set_outputs(graph, node.outputs)
        return bytes(model.SerializeToString())

    def _copy(self) -> onnx.ModelProto:
        model = onnx.ModelProto()
        model.CopyFrom(self._proto)
        return model


def _tensor_attributes(node: ir.Node) -> list[NDArray[Any]]:
    """Such as the value of ConstantOfShape."""
    return [each.as_tensor().numpy() for each in node.attributes.values() if each.type == ir.AttributeType.TENSOR]


def _set_outputs(graph: onnx.GraphProto, names: Sequence[str]) -> None:
    del graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
