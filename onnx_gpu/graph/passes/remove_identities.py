"""Removes nodes that only pass their input on, or that undo a Transpose."""

import numpy as np
import onnx_ir as ir

from onnx_gpu.ir.editing import GraphEdit
from onnx_gpu.ir.structure import constant_of, is_operator, reader_count
from onnx_gpu.ir.types import type_of


def remove_identities(graph: ir.Graph) -> bool:
    with GraphEdit(graph) as edit:
        for node in graph:
            source = node.inputs[0] if node.inputs else None
            if source is not None and not _passes_on(node, source):
                source = _before_transposes(node, source)
            if source is not None and edit.replace(node.outputs[0], source):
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


def _before_transposes(node: ir.Node, source: ir.Value) -> ir.Value | None:
    """Such pairs stand between the operators of a channels-last model, and would hide their neighbours from fusion."""
    first = source.producer()
    if first is None or not all(is_operator(each, "Transpose") and "perm" in each.attributes for each in (first, node)):
        return None
    there, back = (list(each.attributes["perm"].value) for each in (first, node))
    is_permutation = sorted(there) == list(range(len(there)))
    return first.inputs[0] if is_permutation and back == np.argsort(there).tolist() else None
