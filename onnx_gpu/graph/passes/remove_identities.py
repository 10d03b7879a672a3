"""Removes nodes that only pass their input on."""

import onnx_ir as ir

from onnx_gpu.ir.editing import GraphEdit
from onnx_gpu.ir.structure import constant_of, is_operator, reader_count
from onnx_gpu.ir.types import type_of


def remove_identities(graph: ir.Graph) -> bool:
    with GraphEdit(graph) as edit:
        for node in graph:
            source = node.inputs[0] if node.inputs else None
            if source is not None and _passes_on(node, source) and edit.replace(node.outputs[0], source):
                edit.remove(node)
    return edit.has_removed


def _passes_on(node: ir.Node, source: ir.Value) -> bool:
    if is_operator(node, "Cast", "CastLike"):
        # A Cast to float8 may saturate infinities, even from the same type.
        return type_of(source) == type_of(node.outputs[0]) and "float8" not in type_of(source).leaf_dtype.name
    if is_operator(node, "Dropout"):
        training = node.inputs[2] if len(node.inputs) > 2 else None
        flag = constant_of(training)
        is_inference = training is None or (flag is not None and not flag.any())
        return is_inference and not any(map(reader_count, node.outputs[1:]))
    return is_operator(node, "Identity")
