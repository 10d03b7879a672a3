"""Weights that the program gives through `SessionOptions`, in place of the model's own."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx
from numpy.typing import NDArray

from onnx_gpu.errors import Fail, UnknownOptionWarning, warn_user
from onnx_gpu.ir.types import onnx_dtype


@dataclass
class GivenWeights:
    """The three follow onnxruntime's `add_initializer` and its two `add_external_initializers` methods."""

    shared: dict[str, NDArray[Any]] = field(default_factory=dict)
    external: dict[str, NDArray[Any]] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)  # by `file_key`

    def __deepcopy__(self, memo: object) -> "GivenWeights":
        """Sessions share the data."""
        return GivenWeights(dict(self.shared), dict(self.external), dict(self.files))

    def array_for(self, name: str | None) -> NDArray[Any] | None:
        return self.shared.get(name or "", self.external.get(name or ""))

    def put_into(self, bodies: Sequence[onnx.GraphProto | onnx.FunctionProto]) -> None:
        """Make the tensors that are replaced external, so that nothing reads what the model stores for them."""
        if not (self.shared or self.external):
            return
        found = set()
        for name, tensor in _stored_tensors(bodies):
            if (array := self.array_for(name)) is not None:
                _check_fit(name, tensor, array, may_reshape=name in self.shared)
                tensor.CopyFrom(onnx.TensorProto(name=name, data_type=tensor.data_type, dims=array.shape))
                tensor.data_location = onnx.TensorProto.EXTERNAL
                tensor.external_data.add(key="location", value="given")
                found.add(name)
        for name in sorted(self.external.keys() - found):
            raise Fail(f"add_external_initializers was given {name!r}, but the model has no such initializer")
        if unused := sorted(self.shared.keys() - found):  # no error, since one SessionOptions may serve several models
            message = f"the model lacks {len(unused)} of the names given to add_initializer, such as {unused[0]!r}"
            warn_user(message, UnknownOptionWarning)


def file_key(location: str | os.PathLike[str]) -> str:
    return os.path.normpath(location)


def _stored_tensors(bodies: Iterable[onnx.GraphProto | onnx.FunctionProto]) -> Iterator[tuple[str, onnx.TensorProto]]:
    for graph in (body for body in bodies if isinstance(body, onnx.GraphProto)):
        yield from ((tensor.name, tensor) for tensor in graph.initializer)
        for node in graph.node:
            if node.op_type == "Constant" and node.output and node.attribute and node.attribute[0].HasField("t"):
                yield node.output[0], node.attribute[0].t


def _check_fit(name: str, stored: onnx.TensorProto, given: NDArray[Any], *, may_reshape: bool) -> None:
    if onnx_dtype(given.dtype) != stored.data_type:
        known = stored.data_type in onnx.TensorProto.DataType.values()
        wanted = onnx.TensorProto.DataType.Name(stored.data_type).lower() if known else "an unknown type"
        raise Fail(f"the value given for the initializer {name!r} is {given.dtype}, but the model's is {wanted}")
    if not may_reshape and given.shape != tuple(stored.dims):
        raise Fail(
            f"the value given for the initializer {name!r} has the shape {list(given.shape)}, "
            f"but the model's has {list(stored.dims)}"
        )
