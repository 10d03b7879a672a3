"""Binds nodes to their functions, and sorts out those that are not lowered but driven by the host."""

import dataclasses
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from onnx_gpu.ir.quantized_weights import product_weighted_by
from onnx_gpu.ir.structure import constant_of, is_operator, operator_name, subgraphs
from onnx_gpu.ir.types import has_type, type_of
from onnx_gpu.operators.registry import Operation
from onnx_gpu.providers.cuda.planning.data_dependent import split_at_count
from onnx_gpu.providers.cuda.registry import operators
from onnx_gpu.providers.cuda.values.random_bits import new_key

_PRODUCTS = "MatMul", "Gemm", "com.microsoft.MatMulNBits"


class BoundNodes:
    """The operations of some nodes, and of the graphs nested in them. Each node is bound once."""

    def __init__(self, nodes: Iterable[ir.Node]) -> None:
        self.of_subgraph: dict[ir.Graph, list[Operation]] = {}
        self.all: list[Operation] = []  # those of a subgraph come before that of its node
        self.outermost = self._bind(nodes)
        self.host_driven = {each.node for each in self.all if _is_host_driven(each.node)}
        # The second half of each operator that `split_at_count` cut in two, by the count that it reads.
        self.trims = {count: each for each in self.all if not each.node.outputs and (count := each.inputs[0])}

    def _bind(self, nodes: Iterable[ir.Node]) -> list[Operation]:
        operations = []
        for node in nodes:
            for graph in subgraphs(node):
                self.of_subgraph[graph] = self._bind(graph)
            bound = split_at_count(_with_random_key(operators.bind(node)))
            operations += bound
            self.all += bound
        return operations


def _is_host_driven(node: ir.Node) -> bool:
    """Whether its function takes each run's real values, since it runs a subgraph or handles more than tensors."""
    values = (value for value in (*node.inputs, *node.outputs) if value is not None and has_type(value))
    has_containers = any(type_of(value).kind != "tensor" for value in values)
    return has_containers or bool(subgraphs(node)) or is_operator(node, "OptionalHasElement")


def with_their_weights(operations: Iterable[Operation]) -> list[list[Operation]]:
    """Each operation, after any that dequantise its weights. Anywhere else, those would be stored in every run."""
    operations, chains = list(operations), []
    nodes, waiting = {each.node for each in operations}, dict[ir.Node, list[Operation]]()
    for operation in operations:
        if (product := product_weighted_by(operation.node)) in nodes:
            waiting.setdefault(product, []).append(operation)
        else:
            chains.append([*waiting.pop(operation.node, ()), operation])
    return chains


def grouped_by_sibling_products(operations: Sequence[Operation]) -> list[list[Operation]]:
    """The products of one value by weights, and their biases, are a group. Any other operation is one by itself."""
    family_of: dict[ir.Value, list[Operation]] = {}  # by the value that the products read
    family_giving: dict[ir.Value, list[Operation]] = {}
    groups: list[list[Operation]] = []
    for *weights, operation in with_their_weights(operations):
        given = operation.inputs[::2] if weights else operation.inputs
        variables = [value for value in given if value is not None and constant_of(value) is None]
        family = None
        if len(variables) == 1 and operator_name(operation.node) in _PRODUCTS:
            family = family_giving[operation.outputs[0]] = family_of.setdefault(variables[0], [])
        elif len(variables) == 1 and is_operator(operation.node, "Add"):
            family = family_giving.get(variables[0])
        if not family:
            groups.append([] if family is None else family)
        (groups[-1] if family is None else family).extend((*weights, operation))
    return groups


def _with_random_key(operation: Operation) -> Operation:
    """The key outlives every plan, so that lowering again does not restart the node's sequence."""
    if "random_key" not in operation.needs:
        return operation
    keywords = {**operation.keywords, "random_key": new_key(operation.node)}
    return dataclasses.replace(operation, keywords=keywords, needs=operation.needs - {"random_key"})
