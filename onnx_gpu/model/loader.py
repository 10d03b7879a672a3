"""Reads a model into onnx-ir, and checks what can be checked without knowing any type."""

import copy
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeAlias

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from onnx_gpu import errors
from onnx_gpu.model.constants import densify_sparse_tensors, lift_constants
from onnx_gpu.model.external_data import ExternalData
from onnx_gpu.model.inferred_shapes import refine_output_shapes
from onnx_gpu.model.signature import NodeArg, fix_dynamic_axes, read_metadata, read_signature
from onnx_gpu.model.validation import check_versions, imported_opsets, sort_and_check_definitions, stamp_opsets

ModelSource: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto | IO[bytes]
FunctionKey: TypeAlias = tuple[str, str, str]  # domain, name, overload

_BODY = ("graph", "functions", "training_info")


@dataclass
class LoadedModel:
    """`graph.inputs` holds `inputs` and then `overridable`, whose stored values are `defaults`.

    Every other initializer, and every Constant node, has become a constant (`graph.structure.constant_of`).
    """

    graph: ir.Graph
    inputs: list[NodeArg]
    overridable: list[NodeArg]
    outputs: list[NodeArg]
    defaults: dict[str, NDArray[Any]]
    functions: dict[FunctionKey, onnx.FunctionProto]
    external_data: ExternalData


class ModelFile:
    """A parsed model, from which `load` makes graphs that can be edited independently."""

    def __init__(
        self,
        source: ModelSource,
        data_folder: str | None = None,
        sizes_by_name: Mapping[str, int] | None = None,
        sizes_by_denotation: Mapping[str, int] | None = None,
    ) -> None:
        """`data_folder` is where a model that came without a path keeps its external data. The sizes fix axes."""
        self.path = Path(source).absolute() if isinstance(source, str | os.PathLike) else None
        self._proto = _parse(_read_file(self.path) if self.path else source, self.path)
        check_versions(self._proto)
        self._external_data = ExternalData(self.path, data_folder)
        for graph in _graph_protos(self._proto.graph):
            densify_sparse_tensors(graph)
            del graph.value_info[:]  # hints, and often wrong
        fix_dynamic_axes(self._proto.graph, sizes_by_name or {}, sizes_by_denotation or {})
        refine_output_shapes(self._proto)
        self._inputs, self._overridable, self._outputs = read_signature(self._proto)
        self.metadata = read_metadata(self._proto)
        for graph in _graph_protos(self._proto.graph):
            _forget_map_types(graph)
            _forget_negative_sizes(graph)

    def header(self) -> onnx.ModelProto:
        """The model without its nodes, weights and functions."""
        header = onnx.ModelProto(
            **{field.name: value for field, value in self._proto.ListFields() if field.name not in _BODY}
        )
        header.graph.name, header.graph.doc_string = self._proto.graph.name or "main", self._proto.graph.doc_string
        for declared, arguments in (
            (header.graph.input, self._inputs + self._overridable),
            (header.graph.output, self._outputs),
        ):
            declared.extend(onnx.helper.make_value_info(each.name, each.type_proto) for each in arguments)
        return header

    def load(self) -> LoadedModel:
        try:
            graph = ir.serde.deserialize_graph(self._proto.graph)
        except ir.serde.SerdeError as error:
            raise errors.InvalidGraph(f"the model's graph is malformed: {_root_cause(error)}") from error
        stamp_opsets(graph, imported_opsets(self._proto.opset_import))
        sort_and_check_definitions(graph)
        by_name = {value.name: value for value in graph.inputs}
        graph.inputs.clear()
        graph.inputs.extend(by_name[argument.name] for argument in self._inputs + self._overridable)
        defaults = lift_constants(graph, self._external_data)
        functions = {(each.domain, each.name, each.overload): each for each in self._proto.functions}
        return LoadedModel(
            graph, self._inputs, self._overridable, self._outputs, defaults, functions, self._external_data
        )


def reopenable(source: ModelSource) -> ModelSource:
    """The source in a form that gives the same model later, whatever the caller does with theirs."""
    if isinstance(source, str | os.PathLike):
        return Path(source).absolute()
    if isinstance(source, onnx.ModelProto):
        return copy.deepcopy(source)
    content = source.read() if hasattr(source, "read") else source
    if isinstance(content, str):
        raise TypeError("a model file must be opened in binary mode")
    return bytes(content) if isinstance(content, bytearray | memoryview) else content


def _read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except (FileNotFoundError, ValueError):  # the second for a NUL in the name
        raise errors.NoSuchFile(f"there is no model file {str(path)!r}") from None
    except IsADirectoryError:
        raise errors.InvalidProtobuf(f"{str(path)!r} is a folder; name the .onnx file in it") from None
    except OSError as error:
        raise errors.Fail(f"cannot read the model file {str(path)!r}: {error.strerror}") from error


def _parse(source: object, path: Path | None) -> onnx.ModelProto:
    name = repr(str(path)) if path else "the model"
    proto = onnx.ModelProto()
    if isinstance(source, onnx.ModelProto):
        proto.CopyFrom(source)  # loading edits it
    else:
        content = source.read() if hasattr(source, "read") else source
        if not isinstance(content, bytes | bytearray | memoryview):
            raise TypeError(f"a model is a path, bytes, a binary file or a ModelProto, not {type(content).__name__}")
        if len(content) == 0:
            raise errors.InvalidArgument(f"{name} is empty")
        try:
            proto.ParseFromString(bytes(content))
        except DecodeError:
            raise errors.InvalidProtobuf(f"{name} is not an ONNX model: {_guess_format(bytes(content[:64]))}") from None
    if not proto.HasField("graph"):
        raise errors.InvalidProtobuf(f"{name} is not an ONNX model: it holds no graph")
    return proto


def _guess_format(start: bytes) -> str:
    if start.startswith(b"version https://git-lfs"):
        return "it is a git-LFS pointer; fetch the real file with `git lfs pull`"
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        return "it is an HTML page, probably from a failed download"
    if start.startswith(b"PK\x03\x04"):
        return "it is a zip archive or a PyTorch checkpoint"
    if start[4:8] == b"ORTM":
        return "it is in onnxruntime's .ort format; use the .onnx file that it was made from"
    return "it cannot be parsed, and may be truncated"


def _graph_protos(root: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    pending = [root]
    while pending:
        graph = pending.pop()
        yield graph
        pending += [attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g")]


def _forget_map_types(graph: onnx.GraphProto) -> None:
    """onnx-ir cannot read them. The signature has kept the inputs' types, and the rest are inferred."""
    for value in (*graph.input, *graph.output):
        if value.type.HasField("map_type") or value.type.sequence_type.elem_type.HasField("map_type"):
            value.ClearField("type")


def _forget_negative_sizes(graph: onnx.GraphProto) -> None:
    """Some exporters write -1 for a dynamic axis."""
    for value in (*graph.input, *graph.output):
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_value < 0:
                axis.ClearField("dim_value")


def _root_cause(error: BaseException) -> BaseException:
    while error.__cause__:
        error = error.__cause__
    return error
