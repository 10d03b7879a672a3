"""Operator schemas: which version of an operator a node means, and what that version promises."""

import functools

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from onnx_gpu.ir.structure import all_graphs, is_operator, subgraphs
from onnx_gpu.operators.contrib import DEFINITIONS
from onnx_gpu.operators.contrib.definition import Definition
from onnx_gpu.operators.custom import CUSTOM_OPERATORS, custom_operator
from onnx_gpu.operators.legacy import LEGACY_OPERATORS

# What the operators here were written against. A later onnx package knows later schemas, whose meaning may differ.
_NEWEST_OPSET = 29

_RANDOM_OPERATORS = (
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
)


def find_schema(domain: str, op_type: str, opset: int) -> OpSchema | None:
    custom = CUSTOM_OPERATORS.get((domain, op_type))  # not cached, since it may be registered at any time
    return custom.schema if custom else _built_in_schema(domain, op_type, opset)


def find_definition(domain: str, op_type: str, opset: int) -> Definition | None:
    """For the operators that onnxruntime has and ONNX lacks, at least in this opset."""
    if not domain and op_type in LEGACY_OPERATORS:
        definition, until = LEGACY_OPERATORS[op_type]
        return definition if opset < until else None
    return DEFINITIONS.get((domain, op_type))


def definition_of(node: ir.Node) -> Definition | None:
    return find_definition(node.domain, node.op_type, node.version or 0)


@functools.cache
def _built_in_schema(domain: str, op_type: str, opset: int) -> OpSchema | None:
    if definition := find_definition(domain, op_type, opset):
        return definition.schema
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return None


def schema_of(node: ir.Node) -> OpSchema | None:
    """The loader has set `node.version` to the opset that the node's model or function imports."""
    return find_schema(node.domain, node.op_type, node.version or 0)


@functools.cache
def newest_opsets() -> dict[str, int]:
    """By domain, for the domains whose schemas are known."""
    known = {domain: newest for domain, (_, newest) in onnx.defs.C.schema_version_map().items()}
    return known | {"": min(known[""], _NEWEST_OPSET)}


def is_random(node: ir.Node) -> bool:
    """Whether two runs of the node on the same inputs may differ. Such a node is never folded or merged."""
    inner_nodes = [inner for graph in subgraphs(node) for nested in all_graphs(graph) for inner in nested]
    return _is_random_itself(node) or any(map(_is_random_itself, inner_nodes))


def _is_random_itself(node: ir.Node) -> bool:
    if custom := custom_operator(node):
        return not custom.is_pure
    return is_operator(node, *_RANDOM_OPERATORS) or _may_drop_out(node)


def _may_drop_out(node: ir.Node) -> bool:
    return is_operator(node, "Dropout") and len(node.inputs) > 2 and node.inputs[2] is not None
