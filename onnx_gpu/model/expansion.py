"""Measures a model as it would be with its functions inlined, in time that depends only on the file's size."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

import onnx

from onnx_gpu.errors import InvalidGraph
from onnx_gpu.ir.limits import MAX_EXPANDED_BYTES, MAX_FUNCTION_NESTING, MAX_NODES, MAX_SUBGRAPH_NESTING

FunctionKey: TypeAlias = tuple[str, str, str]  # domain, name, overload


def functions_of(model: onnx.ModelProto) -> dict[FunctionKey, onnx.FunctionProto]:
    return {(each.domain, each.name, each.overload): each for each in model.functions}


def check_expansion(model: onnx.ModelProto) -> None:
    _Measure(model).nodes(model.graph.node, subgraph_depth=0, function_depth=0)


def too_many_nodes() -> InvalidGraph:
    return InvalidGraph(f"the model has over {MAX_NODES:,} nodes once its functions are expanded, which is the limit")


def too_deep_subgraphs() -> InvalidGraph:
    return InvalidGraph(f"the model nests subgraphs over {MAX_SUBGRAPH_NESTING} deep, which is the limit")


@dataclass
class _Size:
    nodes: int = 0
    nbytes: int = 0
    references: Counter[str] = field(default_factory=Counter)  # how often it holds each attribute of its function

    def add(self, other: "_Size", times: int = 1) -> None:
        self.nodes += other.nodes * times
        self.nbytes += other.nbytes * times
        for name, count in other.references.items():
            self.references[name] += count * times
        if self.nodes > MAX_NODES:
            raise too_many_nodes()
        if self.nbytes > MAX_EXPANDED_BYTES:
            raise InvalidGraph(f"the model's functions expand to over {MAX_EXPANDED_BYTES:,} bytes, which is the limit")


class _Measure:
    """A function is measured at its first call. A later call may lie deeper, which inlining finds in good time."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._functions = functions_of(model)
        self._bodies: dict[FunctionKey, _Size] = {}

    def nodes(self, nodes: Iterable[onnx.NodeProto], subgraph_depth: int, function_depth: int) -> _Size:
        if subgraph_depth > MAX_SUBGRAPH_NESTING:
            raise too_deep_subgraphs()
        total, one_node = _Size(), _Size(nodes=1)
        for node in nodes:
            total.add(one_node)
            if self._functions and (node.domain, node.op_type, node.overload) in self._functions:
                total.add(self._call(node, subgraph_depth, function_depth))
                continue
            for attribute in node.attribute:
                if attribute.ref_attr_name or attribute.HasField("g"):
                    total.add(self._attribute(attribute, subgraph_depth, function_depth))
        return total

    def _attribute(self, attribute: onnx.AttributeProto, subgraph_depth: int, function_depth: int) -> _Size:
        if attribute.ref_attr_name:
            return _Size(references=Counter([attribute.ref_attr_name]))
        return self.nodes(attribute.g.node, subgraph_depth + 1, function_depth) if attribute.HasField("g") else _Size()

    def _call(self, node: onnx.NodeProto, subgraph_depth: int, function_depth: int) -> _Size:
        if function_depth >= MAX_FUNCTION_NESTING:
            raise InvalidGraph(f"{node.op_type!r} nests functions over {MAX_FUNCTION_NESTING} deep, or recursively")
        key = node.domain, node.op_type, node.overload
        function = self._functions[key]
        if key not in self._bodies:
            body = self.nodes(function.node, subgraph_depth, function_depth + 1)
            body.add(_Size(nbytes=function.ByteSize()))
            for default in function.attribute_proto:  # as if no call replaced it
                size = self._attribute(default, subgraph_depth, function_depth + 1)
                body.add(_Size(size.nodes, size.nbytes + default.ByteSize()), body.references[default.name])
            self._bodies[key] = body
        body = self._bodies[key]
        total = _Size(body.nodes, body.nbytes)
        for argument in node.attribute:
            size = self._attribute(argument, subgraph_depth, function_depth)
            size.nbytes += argument.ByteSize()
            total.add(size, max(body.references[argument.name], 1))
        return total
