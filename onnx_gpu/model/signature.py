"""A model's inputs and outputs, as it declares them."""

from dataclasses import dataclass

import onnx

from onnx_gpu.errors import InvalidGraph
from onnx_gpu.graph.types import ValueType, type_from_proto

_FIRST_IR_WITH_OVERRIDABLE_INITIALIZERS = 4


@dataclass(frozen=True, repr=False)
class NodeArg:
    """An input or output, with onnxruntime's `name`, `type` and `shape`."""

    name: str
    _type: ValueType | None
    _shape: tuple[int | str | None, ...] | None  # None where even the rank is unknown

    @property
    def type(self) -> str:
        """Such as `tensor(float)`."""
        return str(self._type)

    @property
    def shape(self) -> list[int | str | None]:
        """Each axis is a size, the name of a dynamic axis, or None. Empty for a scalar and for an unknown rank."""
        return list(self._shape or ())

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


def read_signature(model: onnx.ModelProto) -> tuple[list[NodeArg], list[NodeArg], list[NodeArg]]:
    """The required inputs, the initializers that a feed may override, and the outputs."""
    stored = {tensor.name for tensor in model.graph.initializer}
    inputs = [_read_argument(value) for value in model.graph.input]
    if len({argument.name for argument in inputs}) != len(inputs):
        raise InvalidGraph(f"two of the model's inputs have one name: {[argument.name for argument in inputs]}")
    required = [argument for argument in inputs if argument.name not in stored]
    for argument in required:
        if argument._type is None:
            raise InvalidGraph(f"input {argument.name!r} has no type")
    can_override = model.ir_version >= _FIRST_IR_WITH_OVERRIDABLE_INITIALIZERS
    overridable = [argument for argument in inputs if can_override and argument.name in stored and argument._type]
    return required, overridable, [_read_argument(value) for value in model.graph.output]


def _read_argument(value: onnx.ValueInfoProto) -> NodeArg:
    tensor = value.type.tensor_type
    shape = tuple(map(_read_axis, tensor.shape.dim)) if tensor.HasField("shape") else None
    try:
        return NodeArg(value.name, type_from_proto(value.type), shape)
    except ValueError as error:
        raise InvalidGraph(f"{value.name!r} has an unknown type: {error}") from error


def _read_axis(axis: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if axis.HasField("dim_value"):
        return axis.dim_value if axis.dim_value >= 0 else None
    return axis.dim_param or None
