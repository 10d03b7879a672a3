"""Computes with the CPU provider what a later segment must know before it can be planned."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from onnx_gpu.errors import OnnxGpuError
from onnx_gpu.execution.provider import RunContext
from onnx_gpu.graph.partitioner import make_parts
from onnx_gpu.ir.structure import constant_of, describe, present_outputs
from onnx_gpu.operators.control_flow import Subgraph
from onnx_gpu.operators.failures import OPERATOR_ERRORS, node_failure
from onnx_gpu.providers.cpu.provider import CpuProvider
from onnx_gpu.providers.cpu.registry import operators

Values = dict[ir.Value, Any]


class CannotCompute(Exception):
    """The text names a node that only CUDA runs."""


def look_up(value: ir.Value | None, values: Values) -> Any:
    return values[value] if value in values else constant_of(value)


def compile_nodes(nodes: Sequence[ir.Node], wanted: Sequence[ir.Value]) -> Callable[[Values], None]:
    """A function that adds the `wanted` results of the nodes to the values."""
    _check_support(nodes)
    (part,) = make_parts([nodes], wanted)
    compiled = CpuProvider({}, threads=0).compile(part)

    def compute(values: Values) -> None:
        results = compiled.run([values[value] for value in part.inputs], [False] * len(part.outputs), RunContext())
        values.update(zip(part.outputs, results, strict=True))

    return compute


def drive(node: ir.Node, values: Values, run_body: Callable[[ir.Graph, Values], list[Any]]) -> None:
    """Add the results of a node with subgraphs to the values. Each call of a subgraph goes through `run_body`."""

    def body(graph: ir.Graph) -> Subgraph:
        return Subgraph(graph, lambda given: run_body(graph, values | dict(zip(graph.inputs, given, strict=True))), [])

    operation = operators.bind(node)
    keywords = {name: body(each) if isinstance(each, ir.Graph) else each for name, each in operation.keywords.items()}
    arguments = [look_up(value, values) for value in operation.inputs]
    try:
        results = operation.function(*arguments, **keywords)
    except OnnxGpuError:
        raise  # from a subgraph, and it names its own node
    except OPERATOR_ERRORS as error:
        raise node_failure(node, [getattr(each, "shape", None) for each in arguments], error) from error
    by_value = dict(zip(node.outputs, results, strict=False))
    values.update({value: by_value[value] for value in present_outputs(node)})


def _check_support(nodes: Sequence[ir.Node]) -> None:
    provider = CpuProvider({}, threads=0)
    for node in nodes:
        if reason := provider.supports(node):
            raise CannotCompute(f"the CPU provider cannot compute {describe(node)}: {reason}")
