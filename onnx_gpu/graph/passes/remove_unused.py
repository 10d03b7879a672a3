"""Removes nodes that no output depends on.

onnx-ir's pass also drops unused optional outputs, which would change what an old BatchNormalization computes.
"""

import onnx_ir as ir

from onnx_gpu.graph.structure import reader_count, remove_node


def remove_unused(graph: ir.Graph) -> bool:
    changed = False
    for node in reversed(graph):
        if not any(map(reader_count, node.outputs)):
            remove_node(node)
            changed = True
    return changed
