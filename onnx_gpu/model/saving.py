"""Writes an optimised graph as an ONNX file that any runtime can load."""

import itertools
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx import numpy_helper

from onnx_gpu.errors import Fail, InvalidArgument
from onnx_gpu.ir.structure import all_graphs, constant_of
from onnx_gpu.ir.types import STRING, has_type, type_of
from onnx_gpu.model.loader import LoadedModel

_MAX_INLINE_BYTES = 2**31 - (64 << 20)  # protobuf's limit, less room for the nodes
_DATA_ALIGNMENT = 64  # so that a mapped tensor suits any vector instruction
_FIRST_IR_WITH_FREE_INITIALIZERS = 4


def save_model(
    model: LoadedModel, header: onnx.ModelProto, path: Path, data_name: str | None, least_bytes: int
) -> None:
    """`header` has all but the graph's nodes and weights. Those over 2 GB go to `<file>.data`, if no file is named."""
    writer = _GraphWriter(model)
    saved = onnx.ModelProto()
    saved.CopyFrom(header)
    saved.ir_version = max(header.ir_version, _FIRST_IR_WITH_FREE_INITIALIZERS)
    saved.graph.node.extend(writer.nodes(model.graph, [argument.name for argument in model.outputs]))
    for declared, value in zip(saved.graph.output, model.graph.outputs, strict=True):
        if has_type(value):  # the model may give none, or only a shape may have been inferred
            declared.type.MergeFrom(type_of(value).to_proto())
    del saved.opset_import[:]
    saved.opset_import.extend(onnx.helper.make_opsetid(*each) for each in _opsets(model.graph, header).items())
    weights = {**model.defaults, **writer.constants}
    if data_name is None and sum(array.nbytes for array in weights.values()) > _MAX_INLINE_BYTES:
        data_name = f"{path.name}.data"
    if data_name is not None and (Path(data_name).name != data_name or data_name == path.name):
        raise InvalidArgument(f"the external data needs a file name of its own beside the model, not {data_name!r}")
    try:
        with _replacing(path) as model_file, _replacing(data_name and path.with_name(data_name)) as data_file:
            for name, array in weights.items():
                tensor = numpy_helper.from_array(array, name)
                if data_name and data_file and array.dtype != STRING and array.nbytes >= least_bytes:
                    _move_to_file(tensor, data_file, data_name)
                saved.graph.initializer.append(tensor)
            model_file.write(saved.SerializeToString())  # type: ignore[union-attr]
    except OSError as error:
        raise Fail(f"cannot write the optimised model {str(path)!r}: {error.strerror}") from error


class _GraphWriter:
    """Passes and inlining leave names that clash or are missing, so every inner value is named afresh."""

    def __init__(self, model: LoadedModel) -> None:
        self._names = {value: value.name or "" for value in model.graph.inputs}
        self._taken = {*self._names.values(), *(argument.name for argument in model.outputs)}
        self._node_names: set[str] = set()
        self.constants: dict[str, NDArray[Any]] = {}

    def nodes(self, graph: ir.Graph, output_names: Sequence[str]) -> list[onnx.NodeProto]:
        for value, name in zip(graph.outputs, output_names, strict=True):
            if (producer := value.producer()) is not None and producer.graph is graph:
                self._names.setdefault(value, name)
        nodes = list(map(self._node, graph))
        for name, value in dict(zip(output_names, graph.outputs, strict=True)).items():
            if self._name(value) != name:
                nodes.append(onnx.helper.make_node("Identity", [self._name(value)], [name]))
        return nodes

    def _node(self, node: ir.Node) -> onnx.NodeProto:
        inputs, outputs = (
            list(map(self._name, node.inputs)),
            [self._name(each) if each.name else "" for each in node.outputs],
        )
        name = _unused(node.name or node.op_type, self._node_names)
        written = onnx.helper.make_node(node.op_type, inputs, outputs, name, domain=node.domain)
        for key, attribute in node.attributes.items():
            if attribute.type == ir.AttributeType.GRAPH:
                written.attribute.append(onnx.helper.make_attribute(key, self._subgraph(attribute.value)))
            else:
                written.attribute.append(ir.serde.serialize_attribute(attribute))
        return written

    def _subgraph(self, graph: ir.Graph) -> onnx.GraphProto:
        inputs = [_declaration(self._name(value), value) for value in graph.inputs]
        names = [_unused(value.name or "result", self._taken) for value in graph.outputs]
        outputs = list(map(_declaration, names, graph.outputs))
        return onnx.helper.make_graph(self.nodes(graph, names), graph.name or "body", inputs, outputs)

    def _name(self, value: ir.Value | None) -> str:
        if value is None:
            return ""
        if value not in self._names:
            self._names[value] = _unused(value.name or "value", self._taken)
            if (array := constant_of(value)) is not None:
                self.constants[self._names[value]] = array
        return self._names[value]


def _unused(wanted: str, taken: set[str]) -> str:
    name, numbers = wanted, itertools.count(len(taken))
    while name in taken:
        name = f"{wanted}_{next(numbers)}"
    taken.add(name)
    return name


def _declaration(name: str, value: ir.Value) -> onnx.ValueInfoProto:
    declared = onnx.ValueInfoProto(name=name, type=type_of(value).to_proto() if has_type(value) else None)
    # onnxruntime must know whether a loop's counter and condition are scalars.
    if value.is_graph_input() and value.shape is not None and declared.type.HasField("tensor_type"):
        ir.serde.serialize_shape_into(declared.type, value.shape)
    return declared


def _opsets(graph: ir.Graph, header: onnx.ModelProto) -> dict[str, int]:
    """The model's own, and those of any other domain that its functions used."""
    opsets = {"" if each.domain == "ai.onnx" else each.domain: each.version for each in header.opset_import}
    for node in (node for nested in all_graphs(graph) for node in nested):
        opsets.setdefault(node.domain, node.version or 1)
    return opsets


def _move_to_file(tensor: onnx.TensorProto, file: IO[bytes], location: str) -> None:
    file.write(bytes(-file.tell() % _DATA_ALIGNMENT))
    onnx.external_data_helper.set_external_data(tensor, location, file.tell(), len(tensor.raw_data))
    file.write(tensor.raw_data)
    tensor.ClearField("raw_data")


@contextmanager
def _replacing(path: Path | str | None) -> Iterator[IO[bytes] | None]:
    """The old file stays whole until the new one is. It may even be the one that the weights are mapped from."""
    if not isinstance(path, Path):
        yield None
        return
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as folder:
        with open(Path(folder, "file"), "wb") as file:
            yield file
        os.replace(file.name, path)
