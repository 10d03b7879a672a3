"""Checks one node against its schema, and finds the types of its outputs."""

import functools
from collections.abc import Sequence

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from onnx_gpu.errors import InvalidGraph
from onnx_gpu.ir.structure import describe
from onnx_gpu.ir.types import ValueType, numpy_dtype, parse_type, tensor_type, type_from_proto, type_of
from onnx_gpu.operators.custom import custom_operator
from onnx_gpu.operators.legacy import LEGACY_OPERATORS
from onnx_gpu.operators.old_opsets import newest_form
from onnx_gpu.operators.schemas import definition_of

_OPTIONAL = OpSchema.FormalParameterOption.Optional
_VARIADIC = OpSchema.FormalParameterOption.Variadic

# onnxruntime ignores any attribute that these do not know, and so optimisers leave some behind.
_TAKE_ANY_ATTRIBUTE = frozenset(
    ["LayerNormalization", "SimplifiedLayerNormalization", "BiasDropout", *LEGACY_OPERATORS]
) - {"MeanVarianceNormalization", "ThresholdedRelu"}
_PRIVATE_PREFIX = "__"  # of attributes that a tool keeps for itself


class _Parameter:
    """A formal input or output. Reading one from the schema copies all its types, so that is done once."""

    def __init__(self, formal: OpSchema.FormalParameter) -> None:
        self.name, self.variable, self.option = formal.name, formal.type_str, formal.option
        self.shares_type = formal.is_homogeneous or formal.option != _VARIADIC
        self.types = frozenset(filter(None, map(parse_type, formal.types)))


class NodeCheck:
    def __init__(self, schema: OpSchema) -> None:
        self._schema = schema
        self._inputs = [_Parameter(formal) for formal in schema.inputs]
        self._outputs = [_Parameter(formal) for formal in schema.outputs]
        self._attribute_types = {
            name: ir.AttributeType(attribute.type)  # type: ignore[arg-type]
            for name, attribute in schema.attributes.items()
        }
        self._required = {name for name, attribute in schema.attributes.items() if attribute.required}

    def check(self, node: ir.Node) -> dict[str, ValueType]:
        """Returns what each type variable stands for."""
        self._check_counts(node)
        self._check_attributes(node)
        bound: dict[str, ValueType] = {}
        for value, formal in zip(node.inputs, _repeat_last(self._inputs, len(node.inputs)), strict=True):
            if value is None:
                if formal.option != _OPTIONAL and formal.shares_type:
                    raise InvalidGraph(f"{describe(node)} lacks its input {formal.name}")
                continue
            actual = type_of(value)
            if actual not in formal.types:
                raise InvalidGraph(
                    f"{describe(node)}: in opset {node.version} its input {formal.name} cannot be {actual}, "
                    f"which {value.name!r} is"
                )
            if formal.shares_type and bound.setdefault(formal.variable, actual) != actual:
                raise InvalidGraph(
                    f"{describe(node)}: its input {formal.name} is {actual}, but must be {bound[formal.variable]} "
                    "like an earlier one"
                )
        return bound

    def output_types(self, node: ir.Node, bound: dict[str, ValueType]) -> list[ValueType | None]:
        """None for an omitted output."""
        formals = _repeat_last(self._outputs, len(node.outputs))
        types = [
            bound.get(formal.variable) or (next(iter(formal.types)) if len(formal.types) == 1 else None)
            for formal in formals
        ]
        if any(found is None and value.name for found, value in zip(types, node.outputs, strict=True)):
            types = [found or inferred for found, inferred in zip(types, self._ask_onnx(node), strict=True)]
        for found, formal, value in zip(types, formals, node.outputs, strict=True):
            if value.name and found not in formal.types:
                raise InvalidGraph(f"{describe(node)}: its output {formal.name} cannot be {found or 'given a type'}")
        return [found if value.name else None for found, value in zip(types, node.outputs, strict=True)]

    def _check_counts(self, node: ir.Node) -> None:
        schema = self._schema
        for what, count, least, most in (
            ("inputs", len(node.inputs), schema.min_input, schema.max_input),
            ("outputs", len(node.outputs), schema.min_output, schema.max_output),
        ):
            if not least <= count <= most:
                limit = f"at least {least}" if count < least else f"at most {most}"
                raise InvalidGraph(f"{describe(node)} has {count} {what}, and takes {limit}")

    def _check_attributes(self, node: ir.Node) -> None:
        """Those that mean nothing are removed."""
        for name in [name for name in node.attributes if name not in self._attribute_types]:
            if not name.startswith(_PRIVATE_PREFIX) and (
                node.op_type not in _TAKE_ANY_ATTRIBUTE or custom_operator(node)
            ):
                raise InvalidGraph(f"{describe(node)} has the attribute {name!r}, which opset {node.version} lacks")
            del node.attributes[name]
        for name, attribute in node.attributes.items():
            if attribute.type != self._attribute_types[name]:
                wanted = self._attribute_types[name]
                raise InvalidGraph(f"{describe(node)}: attribute {name!r} is {attribute.type}, but must be {wanted}")
        if missing := self._required.difference(node.attributes):
            raise InvalidGraph(f"{describe(node)} lacks the attribute {min(missing)!r}")

    def _ask_onnx(self, node: ir.Node) -> list[ValueType | None]:
        """For outputs whose type comes from an attribute, or from inside a sequence or an optional."""
        if contrib := definition_of(node):
            dtypes = contrib.output_dtypes(node, [type_of(each).dtype if each else None for each in node.inputs])
            return [None if dtype is None else tensor_type(dtype) for dtype in dtypes]
        try:
            if node.op_type == "Cast" and node.domain == "":  # too common to serialise, and opset 1 has no rule
                return [tensor_type(numpy_dtype(newest_form(node).attributes["to"]))]
            proto = ir.serde.serialize_node(node)
            # By position: after inlining, two values may have one name.
            proto.input[:] = [f"input{at}" if value else "" for at, value in enumerate(node.inputs)]
            proto.output[:] = [f"output{at}" if value.name else "" for at, value in enumerate(node.outputs)]
            types = {f"input{at}": type_of(value).to_proto() for at, value in enumerate(node.inputs) if value}
            opsets = [onnx.helper.make_opsetid(node.domain, node.version or 0)]
            found = onnx.shape_inference.infer_node_outputs(self._schema, proto, types, opset_imports=opsets)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, KeyError) as error:
            raise InvalidGraph(f"{describe(node)} is malformed: {error}") from error
        return [type_from_proto(found[name]) if name in found else None for name in proto.output]


@functools.cache
def node_check(schema: OpSchema) -> NodeCheck:
    return NodeCheck(schema)


def _repeat_last(formals: Sequence[_Parameter], count: int) -> list[_Parameter]:
    return [formals[min(position, len(formals) - 1)] for position in range(count)]
