"""Chooses the nodes that run in 16 bits: the products, and what keeps their operands and results in 16 bits.

Every other node stays float32. Its casts fuse into its kernel, so that costs nothing unless its result is stored.
"""

from collections.abc import Collection

import onnx_ir as ir

from onnx_gpu.ir.quantized_weights import is_quantized_weight, multiplies_codes
from onnx_gpu.ir.structure import constant_of, is_operator, reader_count, reads_only_shape
from onnx_gpu.ir.types import tensor_type, type_of
from onnx_gpu.operators.registry import Operation
from onnx_gpu.providers.cuda.ops.cast import LARGE_WEIGHT
from onnx_gpu.providers.cuda.precision import roles
from onnx_gpu.providers.cuda.precision.dataflow import (
    Dataflow,
    among,
    float_results,
    floats,
    has_role,
    scales,
    variables,
)
from onnx_gpu.providers.cuda.precision.hazards import Hazards
from onnx_gpu.providers.cuda.values.element_types import FLOAT32, DType

_LARGEST_TRANSFORM = 4 * 4  # a constant matrix this small maps coordinates or colours, and has nothing to gain
_ATTENTION_MASK, _ATTENTION_SCORES = 3, 3  # their places among the inputs and among the outputs


def is_float32(value: ir.Value | None) -> bool:
    return value is not None and type_of(value) == tensor_type(FLOAT32)


def narrowed_inputs(operation: Operation) -> list[int]:
    """The positions of the inputs that change type along with the node. Attention adds its mask in float32."""
    node = operation.node
    kept = {*operation.host_positions, *[_ATTENTION_MASK] * is_operator(node, "Attention")}
    return [position for position, value in enumerate(node.inputs) if is_float32(value) and position not in kept]


class Choice:
    def __init__(self, flow: Dataflow, dtype: DType, kept: Collection[ir.Node]) -> None:
        self._flow, self._hazards, self._kept = flow, Hazards(flow, dtype), kept
        products = self._products()
        convolved = {value for node in products if has_role(node, roles.CONVOLUTIONS) for value in node.inputs[:1]}
        paired = (value for node in products if not _has_weights(node) for value in floats(node.inputs))
        operands = (value for node in products for value in floats(node.inputs))
        self._before_product = flow.upstream(operands, among(roles.MOVES | roles.FEATURE_MAPS))
        self._before_convolution = flow.upstream(floats(convolved), among(roles.MOVES | roles.FEATURE_MAPS))
        self._before_attention = flow.upstream(paired, among(roles.MOVES))
        # What exists in 16 bits. A transformer's residual stream sums matrix products, and never feature maps.
        self._feature_maps = set(floats(convolved))
        self._results: set[ir.Value] = set()
        self.nodes: set[ir.Node] = set()
        for node in flow.operations:
            if node in products or self._follows(node):
                self.nodes.add(node)
                self._results.update(float_results([node]))
                if has_role(node, roles.CONVOLUTIONS) or (node not in products and self._reads_feature_maps(node)):
                    self._feature_maps.update(float_results([node]))

    def sums_of_rounded_values(self) -> set[ir.Node]:
        """The float32 sums that may read a value as a product has rounded it, so that it is stored only once.

        Only a norm reads them, as in a post-norm transformer, so no rounding adds up from one layer to the next.
        """
        sums = (node for node in self._flow.nodes(frozenset(["Add"])) if node not in self.nodes)
        return {node for node in sums if node not in self._kept and _is_only_normalized(node.outputs[0])}

    def _products(self) -> set[ir.Node]:
        # A cache of keys and values is float32 to the caller. A second copy costs more than reading it as it is.
        cached = self._flow.downstream(self._flow.results, lambda node: has_role(node, roles.MOVES) or scales(node))
        products = {
            node
            for node in self._flow.nodes(roles.PRODUCTS)
            if self._is_safe(node) and _gains(node) and not _attends_to(node, cached)
        }
        # The two products of an attention become one kernel only if they have one type.
        for softmax in self._flow.nodes(frozenset(["Softmax"])):
            pair = self._products_around(softmax)
            if not pair <= products:
                products -= pair
        return products

    def _products_around(self, softmax: ir.Node) -> set[ir.Node]:
        scores = self._flow.upstream(floats(softmax.inputs), among(roles.SCORING))
        weights = self._flow.downstream(softmax.outputs, among(roles.SCORING))
        nodes = [*(value.producer() for value in scores), *(use.node for value in weights for use in value.uses())]
        return {node for node in nodes if node and has_role(node, roles.MATRIX_PRODUCTS) and not _has_weights(node)}

    def _is_safe(self, node: ir.Node) -> bool:
        """Whether the node's operands and results can be rounded."""
        hazards, results, operands = self._hazards, float_results([node]), self._operands(node)
        if (
            node in self._kept
            or not results
            or not all(map(is_float32, results))
            or not hazards.exact.isdisjoint(results)
        ):
            return False
        if has_role(node, roles.PRODUCTS) and not hazards.counts.isdisjoint(operands):
            return False
        if is_operator(node, "Attention") and any(map(reader_count, node.outputs[_ATTENTION_SCORES:])):
            return False  # they may have the mask in them
        if not hazards.huge.isdisjoint([*operands, *results]):
            return False
        constants = (value for value in operands if constant_of(value) is not None or is_quantized_weight(value))
        return all(map(hazards.fits, constants))

    def _operands(self, node: ir.Node) -> list[ir.Value]:
        return floats(node.inputs[position] for position in narrowed_inputs(self._flow.operations[node]))

    def _follows(self, node: ir.Node) -> bool:
        if not has_role(node, roles.MOVES | roles.FEATURE_MAPS):
            return False
        given = variables(self._operands(node))
        if self._results.isdisjoint(given):
            wanted = is_operator(node, "Gather") and _is_large_table(node.inputs[0])
        elif has_role(node, roles.MOVES):
            # Where only float32 follows, one cast before the moves is better than one after each.
            is_useful = is_operator(node, "Relu") or not self._before_product.isdisjoint(node.outputs)
            wanted = is_useful and self._results.issuperset(given)
        else:
            wanted = _is_epilogue(node, given) or self._scales_for_attention(node) or self._maps_features(node)
        return wanted and self._is_safe(node)

    def _reads_feature_maps(self, node: ir.Node) -> bool:
        given = variables(self._operands(node))
        return bool(given) and self._feature_maps.issuperset(given)

    def _maps_features(self, node: ir.Node) -> bool:
        """Whether it lies between convolutions, or adds a residual that cuDNN can add."""
        if not self._reads_feature_maps(node) or (is_operator(node, "Div") and variables(node.inputs[1:])):
            return False
        producers = [value.producer() for value in variables(node.inputs)]
        is_residual = is_operator(node, "Add") and any(has_role(each, roles.CONVOLUTIONS) for each in producers)
        return is_residual or node.outputs[0] in self._before_convolution

    def _scales_for_attention(self, node: ir.Node) -> bool:
        """The kernel of an attention then reads the queries or keys in place, and applies the factor itself."""
        if not is_operator(node, "Mul", "Div") or node.outputs[0] not in self._before_attention:
            return False
        return scales(node) or node.inputs[1] in self._hazards.counts


def is_result_of_a_norm(value: ir.Value) -> bool:
    """Any other value may have a mean so large that rounding it would swamp what the next norm keeps."""
    node = value.producer()
    while node and is_operator(node, "Add", "Mul", "Cast") and len(given := variables(node.inputs)) == 1:
        node = given[0].producer()
    if node and is_operator(node, "Div"):
        divisor = node.inputs[1]
        return divisor is not None and is_operator(divisor.producer(), "Sqrt")
    return is_operator(node, "LayerNormalization")


def _is_only_normalized(value: ir.Value, after_bias: bool = False) -> bool:
    readers = [node for node in value.consumers() if not reads_only_shape(node)]
    if value.is_graph_output() or not readers:
        return False
    if len(readers) == 1 and is_operator(readers[0], "Add") and len(variables(readers[0].inputs)) == 1:
        return not after_bias and _is_only_normalized(readers[0].outputs[0], after_bias=True)
    op_types = sorted(node.op_type for node in readers)
    return op_types in (["LayerNormalization"], ["ReduceMean", "Sub"])


def _has_weights(node: ir.Node) -> bool:
    are_constant = len(variables(node.inputs[:2])) < 2 or is_quantized_weight(node.inputs[1])
    return has_role(node, roles.CONVOLUTIONS) or are_constant


def _gains(node: ir.Node) -> bool:
    if is_operator(node, "Einsum") and len(node.inputs) != 2:
        return False
    if multiplies_codes(node):
        return False
    weights = [array for array in map(constant_of, node.inputs[:2]) if array is not None]
    return has_role(node, roles.CONVOLUTIONS) or all(array.size > _LARGEST_TRANSFORM for array in weights)


def _attends_to(node: ir.Node, cached: set[ir.Value]) -> bool:
    if is_operator(node, "Attention"):
        return not cached.isdisjoint([*node.inputs[1:3], *node.outputs[1:3]])
    return not _has_weights(node) and not cached.isdisjoint(node.inputs)


def _is_large_table(value: ir.Value | None) -> bool:
    return (array := constant_of(value)) is not None and array.ndim > 1 and array.size >= LARGE_WEIGHT


def _is_epilogue(node: ir.Node, given: list[ir.Value]) -> bool:
    """Whether it is a bias or a GELU that cuBLASLt applies to a product with weights."""
    source = given[0].producer()
    if len(given) > 1 or source is None or reader_count(given[0]) > 1:
        return False
    if is_operator(node, "Gelu"):
        is_tanh = "approximate" in node.attributes and node.attributes["approximate"].value == "tanh"
        return is_tanh and (has_role(source, roles.MATRIX_PRODUCTS) or is_operator(source, "Add"))
    rows = (array for array in map(constant_of, node.inputs) if array is not None and array.ndim)
    is_bias = is_operator(node, "Add") and any(array.size == array.shape[-1] for array in rows)
    return is_bias and has_role(source, roles.MATRIX_PRODUCTS) and _has_weights(source)
