"""Copies a part with some nodes in 16 bits, and with casts wherever a reader wants the other type."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Collection, Iterable, Sequence

import onnx_ir as ir

from onnx_gpu.execution.provider import Part
from onnx_gpu.ir.node_names import is_named
from onnx_gpu.ir.structure import constant_of, is_operator, new_constant, reads_only_shape
from onnx_gpu.ir.types import onnx_dtype, set_type, tensor_type, type_of
from onnx_gpu.providers.cuda.ops.cast import LARGE_WEIGHT
from onnx_gpu.providers.cuda.planning.operations import grouped_by_sibling_products
from onnx_gpu.providers.cuda.planning.overflow import OverflowMonitor
from onnx_gpu.providers.cuda.precision import roles
from onnx_gpu.providers.cuda.precision.choice import Choice, is_float32, is_result_of_a_norm, narrowed_inputs
from onnx_gpu.providers.cuda.precision.dataflow import Dataflow, has_role, variables
from onnx_gpu.providers.cuda.values.element_types import FLOAT16, FLOAT32, DType

_OPSET_OF_CASTS = 21
_IS_ADDED = "cuda.is_added_cast"


class Conversion:
    """`part` takes and gives the types of `original`. The model's graph, which other parts share, is not edited."""

    def __init__(self, original: Part, dtype: DType, names: Collection[str], kept: Collection[ir.Node] = ()) -> None:
        """The nodes that are `kept`, and those with these `names`, stay float32."""
        self.original = self.part = original
        self._dtype, self._kept, flow = dtype, {*kept}, Dataflow(original)
        self._kept.update(node for node in flow.operations if is_named(node, names))
        choice = Choice(flow, dtype, self._kept)
        narrowed, sums = choice.nodes, choice.sums_of_rounded_values() if dtype == FLOAT16 else set()
        self._narrowed = [node for node in flow.operations if node in narrowed]
        self._originals: dict[ir.Node, ir.Node] = {}  # of the copies that are narrowed
        self._converted: set[ir.Node] = set()
        if narrowed:
            graph = _GraphCopy(flow, narrowed, sums, dtype, self._originals).copy([], original.nodes, original.outputs)
            self._converted = {*self._originals, *(node for node in graph.all_nodes() if node.meta.get(_IS_ADDED))}
            self.part = Part(tuple(graph), original.inputs, tuple(graph.outputs))

    def keeping(self, nodes: Collection[ir.Node]) -> Conversion:
        return Conversion(self.original, self._dtype, (), self._kept.union(nodes))

    def in_float32(self) -> Conversion:
        return self.keeping(self._narrowed)

    def new_monitor(self, locates: bool = False) -> OverflowMonitor | None:
        """bfloat16 has the range of float32."""
        return OverflowMonitor(self._converted, locates) if self._narrowed and self._dtype == FLOAT16 else None

    def culprits(self, sites: Iterable[Sequence[ir.Node]]) -> list[ir.Node]:
        """The model's nodes to keep in float32, given the nodes of each step that overflowed."""
        found: set[ir.Node] = set()
        for site in sites:
            # A cast is made for its readers. What follows a product into its epilogue also follows it into float32.
            readers = (reader for node in site if is_operator(node, "Cast") for reader in node.outputs[0].consumers())
            cast_for = {self._originals[node] for node in readers if node in self._originals}
            own = {self._originals[node] for node in site if node in self._originals}
            found |= cast_for | ({node for node in own if has_role(node, roles.PRODUCTS)} or own)
            if not (cast_for or own):
                return self._narrowed
        return [node for node in self._narrowed if node in found]


class _GraphCopy:
    """The copy of one graph. It may read what the copies of the graphs around it have made so far."""

    def __init__(
        self,
        flow: Dataflow,
        narrowed: set[ir.Node],
        rounding_sums: set[ir.Node],
        dtype: DType,
        originals: dict[ir.Node, ir.Node],
        outer: _GraphCopy | None = None,
    ) -> None:
        self._flow, self._narrowed, self._dtype, self._originals = flow, narrowed, dtype, originals
        self._rounding_sums = rounding_sums
        self._nodes: list[ir.Node] = []
        # Both by the model's value. The part's inputs and the constants stand for themselves.
        self._copies: ChainMap[ir.Value, ir.Value] = outer._copies.new_child() if outer else ChainMap()
        self._casts: ChainMap[ir.Value, ir.Value] = outer._casts.new_child() if outer else ChainMap()

    def copy(self, inputs: Sequence[ir.Value], nodes: Iterable[ir.Node], outputs: Sequence[ir.Value]) -> ir.Graph:
        own_inputs = [self._new_value(value, narrow=False) for value in inputs]
        # Lowering would put the siblings together itself, but it cannot tell that a converted weight is a weight.
        for group in grouped_by_sibling_products([self._flow.operations[node] for node in nodes]):
            for operation in group:
                self._copy_node(operation.node)
        return ir.Graph(own_inputs, list(map(self._result, outputs)), nodes=self._nodes)

    def _copy_node(self, node: ir.Node) -> None:
        narrow = node in self._narrowed
        positions = narrowed_inputs(self._flow.operations[node]) if narrow else ()
        inputs = [
            value and (self._narrow(value, node) if position in positions else self._read(value, node))
            for position, value in enumerate(node.inputs)
        ]
        attributes = list(map(self._copy_attribute, node.attributes.values()))
        outputs = [self._new_value(value, narrow) if value.name else ir.Value(name="") for value in node.outputs]
        self._nodes.append(
            ir.Node(
                node.domain, node.op_type, inputs, attributes, outputs=outputs, version=node.version, name=node.name
            )
        )
        if narrow:
            self._originals[self._nodes[-1]] = node

    def _copy_attribute(self, attribute: ir.Attr) -> ir.Attr:
        if attribute.type != ir.AttributeType.GRAPH:
            return attribute
        graph = attribute.as_graph()
        inner = _GraphCopy(self._flow, self._narrowed, self._rounding_sums, self._dtype, self._originals, self)
        return ir.AttrGraph(attribute.name, inner.copy(graph.inputs, graph, graph.outputs))

    def _new_value(self, value: ir.Value, narrow: bool) -> ir.Value:
        copy = self._copies[value] = ir.Value(name=value.name, shape=value.shape)
        set_type(copy, tensor_type(self._dtype) if narrow and is_float32(value) else type_of(value))
        return copy

    def _result(self, value: ir.Value) -> ir.Value:
        array = constant_of(value)  # a value can be the output of only one graph
        return self._as_declared(value) if array is None else new_constant(value.name, array)

    def _read(self, value: ir.Value, reader: ir.Node) -> ir.Value:
        rounded = self._casts.get(value) if reader in self._rounding_sums and is_result_of_a_norm(value) else None
        if rounded is not None and type_of(rounded).leaf_dtype == self._dtype and constant_of(value) is None:
            return self._append("Cast", [rounded], [ir.AttrInt64("to", onnx_dtype(FLOAT32))], FLOAT32)
        return self._copies.get(value, value) if reads_only_shape(reader) else self._as_declared(value)

    def _as_declared(self, value: ir.Value) -> ir.Value:
        copy = self._copies.get(value, value)
        return copy if type_of(copy) == type_of(value) else self._cast(value, type_of(value).leaf_dtype)

    def _narrow(self, value: ir.Value, reader: ir.Node) -> ir.Value:
        array = constant_of(value)
        if array is None:
            copy = self._copies.get(value, value)
            return copy if type_of(copy).leaf_dtype == self._dtype else self._cast(value, self._dtype)
        if array.size >= LARGE_WEIGHT and (others := variables(reader.inputs)):
            # A Cast of a constant would join the first segment, and be copied from there in each run. This one follows
            # another input of its reader into the reader's segment, and so becomes a weight there.
            return self._append("CastLike", [value, self._narrow(others[0], reader)], [], self._dtype)
        if value not in self._casts:
            self._casts[value] = new_constant(value.name, array.astype(self._dtype))
        return self._casts[value]

    def _cast(self, value: ir.Value, dtype: DType) -> ir.Value:
        """All readers share one."""
        if value not in self._casts:
            source = self._copies.get(value, value)
            self._casts[value] = self._append("Cast", [source], [ir.AttrInt64("to", onnx_dtype(dtype))], dtype)
        return self._casts[value]

    def _append(self, op_type: str, inputs: list[ir.Value], attributes: list[ir.Attr], dtype: DType) -> ir.Value:
        result = ir.Value(name=f"{inputs[0].name} (as {dtype.name})")
        set_type(result, tensor_type(dtype))
        node = ir.Node("", op_type, inputs, attributes, outputs=[result], version=_OPSET_OF_CASTS, name=result.name)
        node.meta[_IS_ADDED] = True
        self._nodes.append(node)
        return result
