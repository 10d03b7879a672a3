"""Checks on a model's versions and wiring."""

from collections.abc import Iterable, Mapping

import onnx
import onnx_ir as ir

from onnx_gpu.errors import Fail, InvalidGraph
from onnx_gpu.ir.structure import all_graphs, captured_values, describe, subgraphs
from onnx_gpu.operators.schemas import newest_opsets

NEWEST_IR_VERSION = min(onnx.IR_VERSION, 14)  # a later one may store tensors in ways that the loader does not know


def imported_opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {"" if each.domain == "ai.onnx" else each.domain: each.version for each in imports}


def check_versions(model: onnx.ModelProto) -> None:
    if model.ir_version > NEWEST_IR_VERSION:
        raise Fail(f"the model has IR version {model.ir_version}, and the newest supported is {NEWEST_IR_VERSION}")
    if not model.opset_import:
        raise InvalidGraph("the model imports no opset")
    _check_opset("", imported_opsets(model.opset_import).get("", 0))


def check_names(model: onnx.ModelProto, bodies: Iterable[onnx.GraphProto | onnx.FunctionProto]) -> None:
    """Protobuf gives bytes for text that is not UTF-8. That does no harm in the names of nodes and inner values."""
    graph = model.graph
    names: list[object] = [each.domain for each in model.opset_import]
    for value in (*graph.input, *graph.output):
        names += value.name, *(axis.dim_param for axis in value.type.tensor_type.shape.dim)
    for body in bodies:
        names += {name for node in body.node for name in (node.op_type, node.domain)}
        names += {attribute.name for node in body.node for attribute in node.attribute}
        names += [each.domain for each in getattr(body, "opset_import", ())]
    for name in (name for name in names if not isinstance(name, str)):
        raise InvalidGraph(f"the name {name!r} is not UTF-8; the file may be damaged")


def _check_opset(domain: str, opset: int) -> None:
    newest = newest_opsets().get(domain, opset)
    if not 0 <= opset < 2**31:
        raise InvalidGraph(f"the model imports opset {opset} of {domain or 'ai.onnx'!r}, which is no version")
    if opset > newest:
        raise Fail(f"the model uses opset {opset} of {domain or 'ai.onnx'}, and the newest supported is {newest}")


def stamp_opsets(graph: ir.Graph, opsets: Mapping[str, int]) -> None:
    """Give each node a name, and its own opset: functions are inlined among nodes that may have another."""
    for nested in all_graphs(graph):
        for position, node in enumerate(nested):
            name: str | bytes = node.name or f"{node.op_type}_{position}"
            node.name = name if isinstance(name, str) else name.decode(errors="backslashreplace")
            if node.domain not in opsets:
                raise InvalidGraph(f"{describe(node)} is of domain {node.domain!r}, which its function does not import")
            _check_opset(node.domain, opsets[node.domain])
            node.version = opsets[node.domain]


def sort_and_check_definitions(graph: ir.Graph) -> None:
    """Put the nodes in an order that they can run in, or say why there is none."""
    for node in (node for nested in all_graphs(graph) for node in nested):
        for name in (name for name, attribute in node.attributes.items() if attribute.is_ref()):
            raise InvalidGraph(f"{describe(node)} takes its attribute {name!r} from a function, but is in none")
    for value in captured_values(graph):
        readers = [describe(use.node) for use in value.uses()]
        raise InvalidGraph(f"{value.name!r} is never defined, but is read by {readers[0] if readers else 'the caller'}")
    for value in graph.outputs:
        if value.producer() is None and not value.is_graph_input() and not value.is_initializer():
            raise InvalidGraph(f"output {value.name!r} is never defined")
    sort_nodes(graph)


def _is_sorted(graph: ir.Graph) -> bool:
    """Nearly every model is, and looking costs a fifth of sorting. One with subgraphs is not looked into."""
    earlier: set[ir.Node | None] = {None}
    for node in graph:
        if subgraphs(node) or not earlier.issuperset([value.producer() for value in node.inputs if value]):
            return False
        earlier.add(node)
    return True


def sort_nodes(graph: ir.Graph) -> None:
    if _is_sorted(graph):
        return
    try:
        graph.sort()
    except ValueError as error:
        raise InvalidGraph("the model's nodes form a cycle") from error
