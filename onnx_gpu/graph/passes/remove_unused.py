"""Removes nodes that no output depends on.

onnx-ir's pass also drops unused optional outputs, which would change what an old BatchNormalization computes.
"""

import onnx_ir as ir

from onnx_gpu.ir.editing import GraphEdit
from onnx_gpu.ir.structure import reader_count


def remove_unused(graph: ir.Graph) -> bool:
    with GraphEdit(graph) as edit:
        for node in reversed(graph):
            if not any(map(reader_count, node.outputs)):
                edit.remove(node)
    return edit.has_removed
