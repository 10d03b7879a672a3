"""A model's inputs and outputs, as it declares them."""

import functools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx

from onnx_gpu.errors import InvalidArgument, InvalidGraph
from onnx_gpu.ir.limits import MAX_RANK
from onnx_gpu.ir.types import ValueType, type_from_proto
from onnx_gpu.model.inferred_shapes import OutputInference

_NO_VERSION = 2**63 - 1  # as onnxruntime reports it


@dataclass(frozen=True, repr=False)
class NodeArg:
    """An input or output, with onnxruntime's `name`, `type` and `shape`."""

    name: str
    _type: ValueType | None
    _declared: bytes  # a serialised TypeProto
    _inference: OutputInference | None = field(default=None, compare=False)

    @functools.cached_property
    def _shape(self) -> tuple[int | str | None, ...] | None:
        """None where even the rank is unknown."""
        tensor = self.type_proto.tensor_type
        return tuple(map(_read_axis, tensor.shape.dim)) if tensor.HasField("shape") else None

    @property
    def type(self) -> str:
        """Such as `tensor(float)`."""
        return str(self._type)

    @property
    def shape(self) -> list[int | str | None]:
        """Each axis is a size, the name of a dynamic axis, or None. Empty for a scalar and for an unknown rank."""
        return list(self._shape or ())

    @property
    def type_proto(self) -> onnx.TypeProto:
        """The whole type, with its denotations and the shapes within a sequence, a map or an optional."""
        declared: onnx.TypeProto = onnx.TypeProto.FromString(self._declared)
        if self._inference:
            self._inference.refine(self.name, declared)
        if self._type and type_from_proto(declared) is None:
            declared.MergeFrom(self._type.to_proto())
        return declared

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def read_metadata(model: onnx.ModelProto) -> ModelMetadata:
    custom = {entry.key: entry.value for entry in model.metadata_props}
    version = model.model_version if model.HasField("model_version") else _NO_VERSION
    graph = model.graph
    return ModelMetadata(
        model.producer_name, graph.name, model.domain, model.doc_string, graph.doc_string, version, custom
    )


def fix_dynamic_axes(graph: onnx.GraphProto, by_name: Mapping[str, int], by_denotation: Mapping[str, int]) -> None:
    """The denotations are in lower case. An output's axis is fixed by its name alone."""
    for value in graph.input:
        for axis in value.type.tensor_type.shape.dim:
            sizes = {by_name.get(axis.dim_param), by_denotation.get(axis.denotation.lower())} - {None}
            if axis.HasField("dim_value") and axis.dim_value >= 0:
                sizes.add(axis.dim_value)
            if len(sizes) > 1:
                name = axis.dim_param or axis.denotation
                raise InvalidArgument(f"the overrides give the axis {name!r} of input {value.name!r} the sizes {sizes}")
            for size in sizes:
                axis.dim_value = size or 0
    for value in graph.output:
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_param in by_name:
                axis.dim_value = by_name[axis.dim_param]


def read_signature(model: onnx.ModelProto) -> tuple[list[NodeArg], list[NodeArg], list[NodeArg]]:
    """The required inputs, the initializers that a feed may override, and the outputs."""
    stored = {tensor.name for tensor in model.graph.initializer}
    inputs = [_read_argument(value) for value in model.graph.input]
    for name in (name for name, count in Counter(argument.name for argument in inputs).items() if count > 1):
        raise InvalidGraph(f"two of the model's inputs have one name: {name!r}")
    required = [argument for argument in inputs if argument.name not in stored]
    for argument in required:
        if argument._type is None:
            raise InvalidGraph(f"input {argument.name!r} has no type")
    overridable = [argument for argument in inputs if argument.name in stored and argument._type]
    inference = OutputInference(model)
    return required, overridable, [_read_argument(value, inference) for value in model.graph.output]


def _read_argument(value: onnx.ValueInfoProto, inference: OutputInference | None = None) -> NodeArg:
    if (rank := len(value.type.tensor_type.shape.dim)) > MAX_RANK:
        raise InvalidGraph(f"{value.name!r} has rank {rank:,}, and the limit is {MAX_RANK}")
    try:
        return NodeArg(value.name, type_from_proto(value.type), value.type.SerializeToString(), inference)
    except ValueError as error:
        raise InvalidGraph(f"{value.name!r} has an unknown type: {error}") from error


def _read_axis(axis: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if axis.HasField("dim_value"):
        return axis.dim_value if axis.dim_value >= 0 else None
    return axis.dim_param or None
