"""A part as an ONNX model of its own, which is all that a third-party provider sees of the graph."""

from collections.abc import Iterable
from typing import Any

import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from onnx_gpu.execution.provider import Part
from onnx_gpu.ir.structure import constant_of
from onnx_gpu.ir.types import type_of
from onnx_gpu.operators.schemas import newest_opsets

_FIRST_IR_VERSION = 4  # in which an initializer need not be an input


def with_one_opset(nodes: Iterable[ir.Node]) -> list[list[ir.Node]]:
    """Stretches that each fit in one model. An inlined function may have another opset than its neighbours."""
    stretches: list[list[ir.Node]] = []
    opsets: dict[str, int | None] = {}
    for node in nodes:
        if not stretches or opsets.get(node.domain, node.version) != node.version:
            stretches.append([])
            opsets = {}
        stretches[-1].append(node)
        opsets[node.domain] = node.version
    return stretches


def part_as_model(part: Part) -> onnx.ModelProto:
    """For nodes without subgraphs, in one opset. Every value has its type, and none has a shape."""
    values = dict.fromkeys(value for node in part.nodes for value in (*node.inputs, *node.outputs) if value is not None)
    names: dict[Any, str] = _unique_names(value for value in values if value.name or value.uses())
    opsets = {"": newest_opsets()[""]} | {node.domain: node.version or 0 for node in part.nodes}
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    ir_version = max(_FIRST_IR_VERSION, helper.find_min_ir_version_for(imports, ignore_unknown=True))
    model = onnx.ModelProto(ir_version=ir_version, opset_import=imports)
    graph = model.graph
    graph.name = part.nodes[0].name or "part"
    for node in part.nodes:
        inputs, outputs = ([names.get(value, "") for value in side] for side in (node.inputs, node.outputs))
        proto = graph.node.add(op_type=node.op_type, domain=node.domain, name=node.name, input=inputs, output=outputs)
        proto.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
    ends = {*part.inputs, *part.outputs}
    inner = [value for value in names if value not in ends]
    for listed, members in ((graph.input, part.inputs), (graph.output, part.outputs), (graph.value_info, inner)):
        for value in members:
            if (array := constant_of(value)) is not None:
                graph.initializer.add().CopyFrom(numpy_helper.from_array(array, names[value]))
            else:
                listed.add(name=names[value], type=type_of(value).to_proto())
    return model


def _unique_names(values: Iterable[ir.Value]) -> dict[ir.Value, str]:
    """After inlining, two values may have one name."""
    by_name: dict[str, ir.Value] = {}
    for value in values:
        name = value.name or "value"
        while name in by_name:
            name = f"{name}_{len(by_name)}"
        by_name[name] = value
    return {value: name for name, value in by_name.items()}
