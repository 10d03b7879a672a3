"""Questions about an onnx-ir graph, and the edits that passes share."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_gpu.ir.types import set_type, tensor_type


class NodeLabel(NamedTuple):
    """Stands for a node where only plain data may go. `number` is its position in a list that is kept elsewhere."""

    number: int
    name: str | None
    op_type: str


def describe(node: ir.Node) -> str:
    """The node as messages name it."""
    return f"node {node.name!r} ({operator_name(node)})"


def operator_name(node: ir.Node) -> str:
    name = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
    return name if name.isprintable() else repr(name)


def is_operator(node: ir.Node | None, *op_types: str) -> bool:
    return node is not None and node.op_type in op_types and node.domain == ""


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    attributes = node.attributes.data  # the dict itself, which is many times as fast as onnx-ir's wrapper
    return [each.value for each in attributes.values() if each.type == ir.AttributeType.GRAPH] if attributes else []


def all_graphs(graph: ir.Graph) -> Iterator[ir.Graph]:
    """The graph and those nested in it, outer ones first. A graph may be edited before the next is asked for."""
    pending = [graph]
    while pending:
        current = pending.pop()
        yield current
        pending += [inner for node in current for inner in subgraphs(node)]


def subgraph_nesting(node: ir.Node) -> int:
    """How many levels of graphs lie within the node."""
    levels, graphs = 0, set(subgraphs(node))
    while graphs:
        levels, graphs = levels + 1, {inner for graph in graphs for each in graph for inner in subgraphs(each)}
    return levels


def captured_values(graph: ir.Graph) -> list[ir.Value]:
    """The values of enclosing graphs that this one reads, constants included."""
    own = {*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)}
    read = [*(value for node in graph for value in values_read(node)), *graph.outputs]
    return [value for value in dict.fromkeys(read) if value not in own]


def values_read(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, and what its subgraphs capture."""
    inputs = [value for value in node.inputs if value is not None]
    return inputs + [value for graph in subgraphs(node) for value in captured_values(graph)]


def present_outputs(node: ir.Node) -> list[ir.Value]:
    """An optional output that the node omits has an empty name."""
    return [value for value in node.outputs if value.name]


def reader_count(value: ir.Value) -> int:
    return len(value.uses()) + value.is_graph_output()


def reads_only_shape(node: ir.Node) -> bool:
    return is_operator(node, "Shape", "Size")


def element_reader_count(value: ir.Value) -> int:
    """If it is above one, a 16-bit float is rounded for all its readers, so that they see one number."""
    return sum(_element_readers(use.node, use.idx) for use in value.uses()) + value.is_graph_output()


def _element_readers(node: ir.Node, position: int) -> int:
    if reads_only_shape(node) or (position == 1 and is_operator(node, "CastLike")):
        return 0
    return len(node.outputs) if position == 0 and is_operator(node, "Split") else 1  # each piece goes its own way


def constant_of(value: ir.Value | None) -> NDArray[Any] | None:
    """The read-only array of a value that is the same in every run."""
    return None if value is None else value.meta.data.get("constant")


def make_constant(value: ir.Value, array: NDArray[Any]) -> None:
    """Turn a value that has no producer into a constant. It belongs to no graph, so every graph may read it."""
    array = array.view()
    array.flags.writeable = False
    value.meta["constant"] = array
    set_type(value, tensor_type(array.dtype))


def new_constant(name: str | None, array: NDArray[Any] | np.generic) -> ir.Value:
    value = ir.Value(name=name)
    make_constant(value, np.asarray(array))
    return value
