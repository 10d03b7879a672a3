"""Mends what ONNX's checker refuses and onnxruntime loads all the same, since exporters and optimisers write it."""

from collections.abc import Callable, MutableSequence, Sequence
from typing import TypeVar

import onnx

from onnx_gpu.model.expansion import functions_of
from onnx_gpu.model.validation import imported_opsets
from onnx_gpu.operators.custom import CUSTOM_OPERATORS
from onnx_gpu.operators.schemas import newest_opsets

_Item = TypeVar("_Item")

_FIRST_IR_WITH_OVERRIDABLE_INITIALIZERS = 4
DEVICE_COPIES = ("MemcpyFromHost", "MemcpyToHost")  # onnxruntime saves them in a model that it optimised for a GPU


def repair(model: onnx.ModelProto, bodies: Sequence[onnx.GraphProto | onnx.FunctionProto]) -> None:
    defined = {(domain, name) for domain, name, _ in functions_of(model)} | CUSTOM_OPERATORS.keys()
    has_constant_inputs = model.ir_version < _FIRST_IR_WITH_OVERRIDABLE_INITIALIZERS
    domains = set()
    for node in (node for body in bodies for node in body.node):
        if (node.domain, node.op_type) not in defined:
            if node.op_type == "Constant" or node.domain == "ai.onnx":
                node.domain = ""
            if node.op_type in DEVICE_COPIES and not node.domain:
                node.op_type = "Identity"
        domains.add(node.domain)
        for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
            passed = 0 if node.op_type == "If" else len(node.input)
            if has_constant_inputs or len(graph.input) > passed:
                _drop_stored_inputs(graph)
    for domain in sorted(domains - imported_opsets(model.opset_import).keys()):
        model.opset_import.add(domain=domain, version=newest_opsets().get(domain, 1))
    for graph in (body for body in bodies if isinstance(body, onnx.GraphProto)):
        _keep_last_constants(graph)
    if has_constant_inputs:
        _drop_stored_inputs(model.graph)
    _type_inputs_from_hints(model.graph)


def _drop_stored_inputs(graph: onnx.GraphProto) -> None:
    """Before IR version 4, each initializer had to be listed as an input too, though nothing is passed for it."""
    stored = {tensor.name for tensor in graph.initializer}
    _remove(graph.input, lambda _, value: value.name in stored)


def _keep_last_constants(graph: onnx.GraphProto) -> None:
    """A Constant node takes the place of any input, initializer or earlier Constant of its name."""

    def name_of(node: onnx.NodeProto) -> str | None:
        return node.output[0] if node.op_type == "Constant" and not node.domain and len(node.output) == 1 else None

    last = {name: position for position, name in enumerate(map(name_of, graph.node)) if name}
    _remove(graph.node, lambda position, node: last.get(name_of(node) or "", position) != position)
    _remove(graph.initializer, lambda _, tensor: tensor.name in last)
    _remove(graph.input, lambda _, value: value.name in last)


def _type_inputs_from_hints(graph: onnx.GraphProto) -> None:
    untyped = {value.name: value for value in graph.input if not value.HasField("type")}
    for hint in (*graph.value_info, *graph.output) if untyped else ():
        if hint.name in untyped and hint.HasField("type"):
            untyped[hint.name].type.CopyFrom(hint.type)


def _remove(items: MutableSequence[_Item], is_unwanted: Callable[[int, _Item], bool]) -> None:
    """In place, since assigning to a repeated field would copy every weight."""
    for position in reversed([position for position, item in enumerate(items) if is_unwanted(position, item)]):
        del items[position]
