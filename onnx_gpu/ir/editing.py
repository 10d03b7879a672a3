"""Replaces values and removes nodes. onnx-ir goes through all of a graph's outputs for each such edit; this, once."""

from collections import defaultdict
from typing import Self

import onnx_ir as ir

from onnx_gpu.ir.structure import all_graphs, constant_of, new_constant, subgraphs


class GraphEdit:
    """A `with` block. A removed node reads nothing from then on, and leaves the graph when the block ends."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._removed: list[ir.Node] = []
        self._output_positions: dict[ir.Value, list[int]] = defaultdict(list)
        for position, value in enumerate(graph.outputs):
            self._output_positions[value].append(position)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._graph.remove(self._removed)

    @property
    def has_removed(self) -> bool:
        return bool(self._removed)

    def replace(self, old: ir.Value, new: ir.Value) -> bool:
        """Make everything read `new` in place of `old`. Returns False, and changes nothing, where that cannot be."""
        if old in self._output_positions:
            if (constant := constant_of(new)) is not None:
                new = new_constant(old.name, constant)  # becoming an output would tie the shared value to this graph
            elif new.graph is not self._graph:
                return False  # a subgraph must produce its outputs itself
            for position in self._output_positions.pop(old):
                self._graph.outputs[position] = new
                self._output_positions[new].append(position)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        return True

    def remove(self, node: ir.Node) -> None:
        """Remove a node that nothing reads, and forget the uses by it and by its subgraphs."""
        inner_nodes = [inner for graph in subgraphs(node) for nested in all_graphs(graph) for inner in nested]
        for reader in [node, *inner_nodes]:
            for position in range(len(reader.inputs)):
                reader.replace_input_with(position, None)
        self._removed.append(node)
