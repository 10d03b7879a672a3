"""Reads a feed from the files of `--input`. The session then checks its types and shapes."""

import json
import re
import zipfile
import zlib
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from onnx_gpu.errors import InvalidArgument
from onnx_gpu.model.signature import NodeArg

# What numpy, zipfile, protobuf, onnx and json raise for a damaged file.
_DAMAGE = (
    ValueError,
    TypeError,
    KeyError,
    ArithmeticError,
    EOFError,
    RuntimeError,
    MemoryError,
    DecodeError,
    zipfile.BadZipFile,
    zlib.error,
)


def read_inputs(requests: Sequence[str], required: Sequence[NodeArg], overridable: Sequence[NodeArg]) -> dict[str, Any]:
    """Each request is `FILE` or `NAME=FILE`."""
    reader = _Reader(required, overridable)
    feed: dict[str, Any] = {}
    for request in requests:
        for name, value in reader.read(request).items():
            if name in feed:
                raise InvalidArgument(f"input {name!r} is given twice, the second time by {request}")
            feed[name] = value
    return feed


class _Reader:
    def __init__(self, required: Sequence[NodeArg], overridable: Sequence[NodeArg]) -> None:
        self._names = [argument.name for argument in required]
        self._types = {argument.name: argument.type for argument in (*required, *overridable)}

    def read(self, request: str) -> dict[str, Any]:
        name, path = self._split(request)
        formats = {".npy": self._npy, ".npz": self._npz, ".pb": self._protobuf, ".json": self._json}
        if (suffix := path.suffix.lower()) not in formats:
            raise InvalidArgument(f"the name of an input file ends in .npy, .npz, .pb or .json, unlike {path}")
        try:
            return formats[suffix](path, name)
        except OSError as error:
            raise InvalidArgument(f"cannot read {path}: {error.strerror or error}") from error
        except _DAMAGE as error:
            raise InvalidArgument(f"{path} is not a valid {suffix} file: {error}") from error

    def _split(self, request: str) -> tuple[str | None, Path]:
        # Names and paths may both hold "=", so the model's names decide where to cut.
        for name in sorted(self._types, key=len, reverse=True):
            if request.startswith(f"{name}="):
                return name, Path(request.removeprefix(f"{name}=")).expanduser()
        if "=" in request and not Path(request).exists():
            raise InvalidArgument(
                f"{request} is no file, and the model has no input {request.partition('=')[0]!r}; "
                f"its inputs are {self._names}"
            )
        return None, Path(request)

    def _npy(self, path: Path, name: str | None) -> dict[str, Any]:
        with path.open("rb") as file:
            return {name or self._input_for(path): np.lib.format.read_array(file, allow_pickle=False)}

    def _npz(self, path: Path, name: str | None) -> dict[str, Any]:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            arrays = dict(archive)
        if name in arrays:
            return {name: arrays[name]}
        if len(arrays) == 1 and (name or "arr_0" in arrays):  # numpy's name for an array that was given none
            return {name or self._input_for(path): next(iter(arrays.values()))}
        if name:
            raise InvalidArgument(f"{path} has no array {name!r}; it has {list(arrays)}")
        return arrays

    def _protobuf(self, path: Path, name: str | None) -> dict[str, Any]:
        content = path.read_bytes()
        name = name or self._input_for(path, _stored_name(content))
        # The file does not say which message it holds.
        if self._types[name].startswith("seq"):
            return {name: numpy_helper.to_list(onnx.SequenceProto.FromString(content))}
        if self._types[name].startswith("optional"):
            return {name: numpy_helper.to_optional(onnx.OptionalProto.FromString(content))}
        if self._types[name].startswith("map"):
            return {name: numpy_helper.to_dict(onnx.MapProto.FromString(content))}
        tensor = onnx.TensorProto.FromString(content)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise ValueError("its data is in another file")
        return {name: numpy_helper.to_array(tensor)}

    def _json(self, path: Path, name: str | None) -> dict[str, Any]:
        # From bytes, it finds the encoding and drops a byte order mark. A float would change 9007199254740993.0.
        content = json.loads(path.read_bytes(), parse_float=Decimal)
        if name and isinstance(content, dict) and name in content and not self._types[name].startswith("map"):
            content = content[name]
        values = content if name is None and isinstance(content, dict) else {name or self._input_for(path): content}
        return {key: self._with_integer_keys(key, value) for key, value in values.items()}

    def _with_integer_keys(self, name: str, value: Any) -> Any:
        """JSON's keys are always strings."""
        if not re.search(r"map\(u?int", self._types.get(name, "")):
            return value
        if isinstance(value, list):
            return [self._with_integer_keys(name, item) for item in value]
        return {int(key): item for key, item in value.items()} if isinstance(value, dict) else value

    def _input_for(self, path: Path, stored_name: str = "") -> str:
        """The input that a file of one value is meant for."""
        if stored_name in self._types:
            return stored_name
        if path.stem in self._types:
            return path.stem
        numbered = re.fullmatch(r"input_([0-9]+)\.pb", path.name)  # as in ONNX's test data sets
        if numbered and int(numbered[1]) < len(self._names):
            return self._names[int(numbered[1])]
        if len(self._names) == 1:
            return self._names[0]
        raise InvalidArgument(f"say which input {path} is for, as NAME={path}; the inputs are {self._names}")


def _stored_name(content: bytes) -> str:
    try:
        return str(onnx.TensorProto.FromString(content).name)
    except DecodeError:  # it may still be a sequence, an optional or a map
        return ""
