"""Merges nodes that compute the same thing from the same inputs."""

from collections.abc import Hashable

import numpy as np
import onnx_ir as ir

from onnx_gpu.ir.editing import GraphEdit
from onnx_gpu.ir.structure import constant_of, subgraphs
from onnx_gpu.ir.types import STRING
from onnx_gpu.operators.attributes import decode_attributes
from onnx_gpu.operators.schemas import is_random

# Exporters give each use of a small constant its own copy. Larger ones are weights, not worth comparing.
_COMPARED_ELEMENTS = 16


def merge_duplicates(graph: ir.Graph) -> bool:
    seen: dict[Hashable, ir.Node] = {}
    with GraphEdit(graph) as edit:
        for node in graph:
            if subgraphs(node) or is_random(node):
                continue
            first = seen.setdefault(_computation(node), node)
            if first is not node:
                for duplicate, original in zip(node.outputs, first.outputs, strict=True):
                    edit.replace(duplicate, original)
                edit.remove(node)
    return edit.has_removed


def _computation(node: ir.Node) -> Hashable:
    attributes = frozenset((name, _attribute_key(value)) for name, value in decode_attributes(node).items())
    outputs = tuple(bool(value.name) for value in node.outputs)
    return node.domain, node.op_type, node.version, tuple(map(_input_key, node.inputs)), attributes, outputs


def _input_key(value: ir.Value | None) -> Hashable:
    constant = constant_of(value)
    return _attribute_key(constant) if constant is not None and constant.size <= _COMPARED_ELEMENTS else value


def _attribute_key(value: object) -> Hashable:
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, tuple(value.flat) if value.dtype == STRING else value.tobytes()
    return repr(value)  # unlike ==, this tells -0.0 from 0.0
