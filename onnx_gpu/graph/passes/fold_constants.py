"""Computes at load what is the same in every run."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_gpu.errors import OnnxGpuError
from onnx_gpu.graph.structure import constant_of, new_constant, present_outputs, remove_node, replace_value, subgraphs
from onnx_gpu.graph.types import type_of
from onnx_gpu.operators.schemas import is_random
from onnx_gpu.provider import Part, Provider, RunContext

# A result may have this many more elements than its inputs together. Beyond that, it is cheaper to compute than keep.
MAX_FOLDED_GROWTH = 1 << 22


def fold_constants(graph: ir.Graph, host: Provider) -> bool:
    changed = False
    for node in graph:
        results = _evaluate(node, host)
        if results is not None:
            for value, result in zip(present_outputs(node), results, strict=True):
                replace_value(value, new_constant(value.name, result))
            remove_node(node)
            changed = True
    return changed


def _evaluate(node: ir.Node, host: Provider) -> list[NDArray[Any]] | None:
    given = [constant_of(value) for value in node.inputs if value is not None]
    inputs = [array for array in given if array is not None]
    if len(inputs) < len(given) or subgraphs(node) or is_random(node):
        return None
    outputs = present_outputs(node)
    if any(type_of(value).kind != "tensor" for value in outputs) or host.supports(node) is not None:
        return None
    limit = MAX_FOLDED_GROWTH + sum(array.size for array in inputs)
    if _predicted_size(node, inputs) > limit:
        return None
    try:
        results = host.compile(Part((node,), (), tuple(outputs))).run([], [False] * len(outputs), RunContext())
    except OnnxGpuError:
        return None  # it is in a branch that may never be taken; otherwise the first run reports it
    if sum(result.size for result in results) > limit:
        return None
    return [np.asarray(result, order="C") for result in results]


def _predicted_size(node: ir.Node, inputs: Sequence[NDArray[Any]]) -> float:
    """An upper bound for the operators that can make a huge tensor from a few numbers, so that it is never made."""
    match node.op_type if node.domain == "" else None, inputs:
        case "ConstantOfShape", [shape]:
            return math.prod(map(float, shape.flat))
        case "Expand" | "Tile", [data, factors]:
            return data.size * math.prod(map(float, factors.flat))
        case "Range", [start, limit, delta] if start.size == limit.size == delta.size == 1 and delta.item() != 0:
            return (float(limit.item()) - float(start.item())) / float(delta.item())
    return 0
