"""Computes at load what is the same in every run."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_gpu.errors import OnnxGpuError
from onnx_gpu.execution.provider import Part, Provider, RunContext
from onnx_gpu.graph.passes.constant_budget import ConstantBudget, elements_of
from onnx_gpu.graph.passes.result_sizes import most_elements
from onnx_gpu.ir.arrays import row_major
from onnx_gpu.ir.editing import GraphEdit
from onnx_gpu.ir.limits import MAX_FOLDED_GROWTH
from onnx_gpu.ir.quantized_weights import LARGE_QUANTIZED_WEIGHT, multiplies_codes, product_weighted_by
from onnx_gpu.ir.structure import constant_of, is_operator, new_constant, present_outputs, reader_count, subgraphs
from onnx_gpu.ir.types import type_of
from onnx_gpu.operators.attributes import decode_attributes
from onnx_gpu.operators.schemas import is_random


def fold_constants(graph: ir.Graph, host: Provider, budget: ConstantBudget, keeps_codes: bool = False) -> bool:
    with GraphEdit(graph) as edit:
        for node in graph:
            results = None if budget.is_spent() or (keeps_codes and _has_useful_codes(node)) else _evaluate(node, host)
            if results is not None:
                budget.spend(sum(result.size for result in results), replaced=node.inputs)
                for value, result in zip(present_outputs(node), results, strict=True):
                    edit.replace(value, new_constant(value.name, result))
                edit.remove(node)
    return edit.has_removed


def _has_useful_codes(node: ir.Node) -> bool:
    """Whether it dequantises weights whose product can multiply the codes, or read fewer bytes through them."""
    product, codes = product_weighted_by(node), constant_of(node.inputs[0]) if node.inputs else None
    if product is None or codes is None:
        return False
    return multiplies_codes(product) or (codes.ndim == 2 and codes.size >= LARGE_QUANTIZED_WEIGHT)


def _product_width(node: ir.Node) -> int | None:
    """If the node gives the last size of a product by weights. The bodies of contrib operators split biases by it."""
    if not is_operator(node, "Shape") or decode_attributes(node) != {"start": -1}:
        return None
    product = node.inputs[0].producer() if node.inputs[0] else None
    weights = constant_of(product.inputs[1]) if product and is_operator(product, "MatMul") else None
    return weights.shape[-1] if weights is not None and weights.ndim > 1 else None


def _evaluate(node: ir.Node, host: Provider) -> list[NDArray[Any]] | None:
    if (width := _product_width(node)) is not None:
        return [np.array([width], np.int64)]
    if any(value is not None and constant_of(value) is None for value in node.inputs):
        return None
    if subgraphs(node) or is_random(node):
        return None
    outputs = present_outputs(node)
    if any(type_of(value).kind != "tensor" for value in outputs) or host.supports(node) is not None:
        return None
    limit = MAX_FOLDED_GROWTH + elements_of(node.inputs)
    if not most_elements(node) <= limit:  # it may be NaN
        return None
    try:
        results = host.compile(Part((node,), (), tuple(outputs))).run([], [False] * len(outputs), RunContext())
    except OnnxGpuError:
        return None  # it is in a branch that may never be taken; otherwise the first run reports it
    if sum(result.size for result in results) > limit:
        return None
    return results if _stays_a_view(node) else [row_major(np.asarray(result)) for result in results]


def _stays_a_view(node: ir.Node) -> bool:
    """The transpose of a tied weight, such as an embedding table, for products. A copy would hold it twice."""
    source, result = node.inputs[0] if is_operator(node, "Transpose") else None, node.outputs[0]
    is_tied = source is not None and reader_count(source) > 1
    return is_tied and not result.is_graph_output() and all(is_operator(use.node, "MatMul") for use in result.uses())
