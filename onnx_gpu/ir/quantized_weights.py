"""Weights that a graph holds as codes, and dequantises for one product or convolution."""

import onnx_ir as ir

from onnx_gpu.ir.structure import constant_of, is_operator, reader_count
from onnx_gpu.ir.types import type_of

LARGE_QUANTIZED_WEIGHT = 1 << 16  # elements; with fewer, reading floats takes no longer than a launch

_NARROWINGS = {("float32", "float16"), ("float32", "bfloat16")}
_LONGEST_WAY = 4


def dequantizer_behind(node: ir.Node | None) -> ir.Node | None:
    """The DequantizeLinear that `node` is, or whose result it hands on."""
    for _ in range(_LONGEST_WAY):
        if node is None or not _hands_on(node):
            break
        node = node.inputs[0].producer() if node.inputs[0] else None
    return node if is_operator(node, "DequantizeLinear") else None


def _hands_on(node: ir.Node) -> bool:
    """A product cannot see the codes through any other cast, which would then be made in every run."""
    if is_operator(node, "Cast"):
        return tuple(type_of(each).leaf_dtype.name for each in (*node.inputs, *node.outputs) if each) in _NARROWINGS
    return is_operator(node, "Transpose")


def product_weighted_by(node: ir.Node | None) -> ir.Node | None:
    """If `node` dequantises constants, or hands them on, and only one product reads them, as its weights."""
    if (node := dequantizer_behind(node)) is None:
        return None
    if any(value is not None and constant_of(value) is None for value in node.inputs):
        return None
    for _ in range(_LONGEST_WAY):
        (result,) = node.outputs
        if reader_count(result) != 1 or result.is_graph_output():
            break
        ((reader, position),) = result.uses()
        if reader.graph is not node.graph:
            break
        if not _hands_on(reader):
            return reader if position == 1 and is_operator(reader, "MatMul", "Gemm", "Conv") else None
        node = reader
    return None


def is_quantized_weight(value: ir.Value | None) -> bool:
    return value is not None and product_weighted_by(value.producer()) is not None


def multiplies_codes(product: ir.Node) -> bool:
    """Whether both operands are dequantised, as in the QDQ form, from types that tensor cores take as they are."""
    if len(product.inputs) < 2 or not is_quantized_weight(weights := product.inputs[1]):
        return False
    source = product.inputs[0].producer() if product.inputs[0] else None
    if source is not None and is_operator(source, "Flatten", "Reshape", "Transpose") and source.inputs[0]:
        source = source.inputs[0].producer()
    if not is_operator(source, "DequantizeLinear"):
        return False
    dequantizers = source, dequantizer_behind(weights.producer() if weights else None)
    types = {type_of(codes).leaf_dtype.name for each in dequantizers if each and (codes := each.inputs[0])}
    return types <= {"int8", "uint8"} or (types == {"float8_e4m3fn"} and not is_operator(product, "Conv"))
