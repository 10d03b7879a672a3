"""Gives every value its type, and inlines the functions that no provider runs as they are.

The two go together: a schema's function may depend on the types of its inputs.
"""

from collections.abc import Callable, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from onnx_gpu.errors import Fail, InvalidGraph
from onnx_gpu.graph.functions import inline_function, schema_function
from onnx_gpu.graph.node_check import node_check
from onnx_gpu.ir.editing import GraphEdit
from onnx_gpu.ir.limits import MAX_NODES, MAX_SUBGRAPH_NESTING
from onnx_gpu.ir.structure import describe, is_operator, subgraph_nesting, subgraphs, values_read
from onnx_gpu.ir.types import ValueType, has_type, set_type, tensor_type, type_of
from onnx_gpu.model.expansion import too_deep_subgraphs, too_many_nodes
from onnx_gpu.model.loader import LoadedModel
from onnx_gpu.operators.custom import custom_operator
from onnx_gpu.operators.failures import reporting_exhaustion
from onnx_gpu.operators.schemas import newest_opsets, schema_of


@reporting_exhaustion("expanding the model's functions")
def resolve(model: LoadedModel, is_claimed: Callable[[ir.Node], bool]) -> None:
    """`is_claimed` says whether a node of a known operator should stay, although its schema may have a function."""
    declared = {argument.name: argument._type for argument in model.inputs + model.overridable}
    input_types = [declared[value.name or ""] for value in model.graph.inputs]
    _Resolver(model, is_claimed).resolve_graph(model.graph, input_types)
    for argument, value in zip(model.outputs, model.graph.outputs, strict=True):
        if argument._type not in (None, type_of(value), ValueType("optional", element=type_of(value))):
            raise Fail(f"output {argument.name!r} is declared as {argument.type}, but is {type_of(value)}")


class _Resolver:
    def __init__(self, model: LoadedModel, is_claimed: Callable[[ir.Node], bool]) -> None:
        self._model = model
        self._is_claimed = is_claimed
        self._node_count = 0
        self._subgraph_depth = 0
        # For each result of a custom operator's composition: the type that the operator declares, and its node.
        self._promised: dict[ir.Value, tuple[ValueType, str]] = {}

    def resolve_graph(self, graph: ir.Graph, input_types: Sequence[ValueType | None]) -> list[ValueType]:
        for value, found in zip(graph.inputs, input_types, strict=True):
            if found:
                set_type(value, found)
        with GraphEdit(graph) as edit:
            for node in graph:
                self._check_limits(node)
                self._resolve_node(node, edit)
        for value in graph.outputs:
            if not has_type(value):
                raise InvalidGraph(f"output {value.name!r} of graph {graph.name!r} is never defined")
        return [type_of(value) for value in graph.outputs]

    def _check_limits(self, node: ir.Node) -> None:
        """The loader has measured the model's own functions, but cannot know which of the schemas' are inlined."""
        self._node_count += 1
        if self._node_count > MAX_NODES:
            raise too_many_nodes()
        if self._subgraph_depth + subgraph_nesting(node) > MAX_SUBGRAPH_NESTING:
            raise too_deep_subgraphs()

    def _resolve_node(self, node: ir.Node, edit: GraphEdit) -> None:
        for value in values_read(node):
            if not has_type(value):
                raise InvalidGraph(f"{value.name!r} is never defined, but is read by {describe(node)}")
        schema = schema_of(node)
        local_function = self._model.functions.get((node.domain, node.op_type, node.overload))
        if local_function and not (schema and self._is_claimed(node)):
            inline_function(node, local_function, self._model.external_data, edit)
            return
        if schema is None:
            raise _unknown_operator(node)
        bound = node_check(schema).check(node)
        if not self._is_claimed(node) and (function := schema_function(node, schema)):
            promised = node_check(schema).output_types(node, bound) if custom_operator(node) else []
            results = inline_function(node, function, self._model.external_data, edit)
            for result, declared in zip(results, filter(None, promised), strict=False):
                self._promised[result] = declared, describe(node)
            return
        if is_operator(node, "If", "Loop", "Scan", "SequenceMap"):
            types = self._control_flow_types(node)
        elif subgraphs(node):
            raise Fail(f"{describe(node)} has a subgraph, and no provider runs it")
        else:
            types = node_check(schema).output_types(node, bound)
        if len(types) < len(node.outputs):
            raise InvalidGraph(f"{describe(node)} has {len(node.outputs)} outputs, but its subgraph gives {len(types)}")
        for value, found in zip(node.outputs, types, strict=False):
            if found:
                set_type(value, found)
                self._check_promise(value)

    def _check_promise(self, value: ir.Value) -> None:
        if value in self._promised:
            declared, node = self._promised[value]
            if declared != type_of(value):
                raise InvalidGraph(f"the composition of {node} gives {type_of(value)} for an output of {declared}")

    def _control_flow_types(self, node: ir.Node) -> Sequence[ValueType | None]:
        inputs = [type_of(value) if value else None for value in node.inputs]
        if is_operator(node, "If"):
            first, second = (self._resolve_subgraph(node, graph, []) for graph in subgraphs(node))
            if len(first) != len(second) or list(map(_unwrapped, first)) != list(map(_unwrapped, second)):
                raise InvalidGraph(f"the branches of {describe(node)} give different types")
            return [one if one.kind == "optional" else other for one, other in zip(first, second, strict=True)]
        body = subgraphs(node)[0]
        if is_operator(node, "Loop"):
            counters = [tensor_type(np.dtype(np.int64)), tensor_type(np.dtype(np.bool_))]
            return self._resolve_subgraph(node, body, [*counters, *inputs[2:]])[1:]
        if is_operator(node, "Scan"):
            return self._resolve_subgraph(node, body, inputs[1:] if (node.version or 0) < 9 else inputs)
        elements = [each.element or each if each else None for each in inputs]
        return [ValueType("seq", element=each) for each in self._resolve_subgraph(node, body, elements)]

    def _resolve_subgraph(self, node: ir.Node, graph: ir.Graph, inputs: Sequence[ValueType | None]) -> list[ValueType]:
        if len(graph.inputs) != len(inputs):
            raise InvalidGraph(f"{describe(node)} passes {len(inputs)} values to a subgraph of {len(graph.inputs)}")
        self._subgraph_depth += 1
        results = self.resolve_graph(graph, inputs)
        self._subgraph_depth -= 1
        return results


def _unwrapped(value_type: ValueType) -> ValueType | None:
    return value_type.element if value_type.kind == "optional" else value_type


def _unknown_operator(node: ir.Node) -> Exception:
    if node.domain == "com.microsoft.nchwc":
        return Fail(
            f"{describe(node)} is in onnxruntime's NCHWc layout, which suits only the CPU that the model was optimised "
            "on; load the original model instead"
        )
    if node.domain not in newest_opsets():
        return Fail(
            f"{describe(node)} is a custom operator that no provider implements; "
            "onnx_gpu.extension.register_operator adds one"
        )
    known = [schema for schema in onnx.defs.get_all_schemas_with_history() if schema.domain == node.domain]
    alike = [schema for schema in known if schema.name.lower() == node.op_type.lower()]
    hint = ""
    if alike:
        first = min(alike, key=lambda schema: schema.since_version)
        hint = f"; there is {first.name}, from opset {first.since_version}"
    return InvalidGraph(f"{describe(node)} is no operator of opset {node.version}{hint}")
