"""From a path, bytes, a file or a proto to a ModelProto of our own, or to the reason why it is no model."""

import codecs
import io
import itertools
import os
import re
from pathlib import Path
from typing import Any

import onnx
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError

from onnx_gpu import errors
from onnx_gpu.ir.limits import MAX_SUBGRAPH_NESTING

LFS_POINTER = b"version https://git-lfs"
LFS_ADVICE = "is a git-LFS pointer; fetch the real file with `git lfs pull`"

_MAX_PROTOBUF_BYTES = 2**31 - 1
_TELLING_BYTES = 4096

_OTHER_FORMATS = {
    re.escape(LFS_POINTER): f"it {LFS_ADVICE}",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)": "it is an HTML page or XML, probably from a failed download",
    rb"PK\x03\x04": "it is a zip archive or a PyTorch checkpoint; unpack it, or export the model to ONNX",
    rb"\x80[\x02-\x05]": "it is a pickle, such as a PyTorch checkpoint, and is never opened; export the model to ONNX",
    rb"\x1f\x8b\x08": "it is compressed with gzip; unpack it",
    rb"(?s).{4}ORTM": "it is in onnxruntime's .ort format; use the .onnx file that it was made from",
    rb"(?s).{4}\0{4}\{\"": "it holds weights in the safetensors format; export the model to ONNX",
    rb"GGUF": "it is in llama.cpp's GGUF format",
}

_TEXT_SYNTAX = re.compile(rb"(\xef\xbb\xbf)?(\s|#.*\n)*<\s*\w+\s*:")
_TEXT_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"|#.*|[(){}]')
_MAX_TEXT_NESTING = 100


def parse_model(source: object, path: Path | None) -> onnx.ModelProto:
    name = repr(str(path)) if path else "the model"
    proto = onnx.ModelProto()
    if isinstance(source, onnx.ModelProto):
        proto.CopyFrom(source)  # loading edits it
    else:
        content = _read_file(path) if path else content_of(source)
        if not isinstance(content, bytes | bytearray | memoryview):
            raise TypeError(f"a model is a path, bytes, a binary file or a ModelProto, not {type(content).__name__}")
        if len(content) == 0:
            raise errors.InvalidArgument(f"{name} is empty")
        proto = _decode(bytes(content), path.suffix.lower() if path else "", name)
    if not proto.HasField("graph"):
        raise _no_model(name, "it holds no graph, and may be truncated")
    return proto


def content_of(source: object) -> Any:
    """What is left in a file object. Anything else is its own content."""
    if not hasattr(source, "read"):
        return source
    if isinstance(source, io.TextIOBase) or isinstance(content := source.read(), str):
        raise TypeError("a model file must be opened in binary mode")
    return content


def _read_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size > _MAX_PROTOBUF_BYTES:
                too_large = "it is over protobuf's limit of 2 GB; a larger model keeps its weights as external data"
                raise _no_model(repr(str(path)), _other_format(file.read(_TELLING_BYTES)) or too_large)
            return file.read()
    except (FileNotFoundError, NotADirectoryError, ValueError):  # the last for a NUL in the name
        link = "; it is a link to a file that is missing" if os.path.islink(path) else ""
        raise errors.NoSuchFile(f"there is no model file {str(path)!r}{link}") from None
    except IsADirectoryError:
        raise errors.InvalidProtobuf(f"{str(path)!r} is a folder; name the .onnx file in it") from None
    except OSError as error:
        raise errors.Fail(f"cannot read the model file {str(path)!r}: {error.strerror}") from error


def _decode(content: bytes, suffix: str, name: str) -> onnx.ModelProto:
    """The content decides, but for protobuf's own text forms, which have no mark and so go by ONNX's suffixes."""
    start, problem = content[:_TELLING_BYTES], "it holds no graph, and may be truncated"
    try:
        proto: onnx.ModelProto = onnx.ModelProto.FromString(content)
        if proto.HasField("graph"):
            return proto
    except DecodeError as error:
        too_deep = f"it nests subgraphs or types over {MAX_SUBGRAPH_NESTING} deep"
        problem = too_deep if "depth" in str(error).lower() else "it cannot be parsed, and may be truncated"
    if other := _other_format(start):
        raise _no_model(name, other)
    form = onnx.serialization.registry.get_format_from_file_extension(suffix)
    try:
        if form == "onnxtxt" or _TEXT_SYNTAX.match(start):
            return _parse_text_syntax(content.decode("utf-8-sig"))
        if form in ("json", "textproto"):
            return onnx.load_model_from_string(content.removeprefix(codecs.BOM_UTF8), form)
    except (
        onnx.parser.ParseError,
        text_format.Error,
        json_format.Error,
        ValueError,
        IndexError,
        RuntimeError,
    ) as error:
        problem = f"its text cannot be parsed: {str(error)[:500]!r}"
    raise _no_model(name, problem)


def _parse_text_syntax(text: str) -> onnx.ModelProto:
    """ONNX's parser recurses in C++, where running out of stack ends the process."""
    steps = ((token[0] in "({") - (token[0] in ")}") for token in _TEXT_TOKEN.finditer(text))
    if max(itertools.accumulate(steps), default=0) > _MAX_TEXT_NESTING:
        raise ValueError(f"it nests brackets over {_MAX_TEXT_NESTING} deep")
    try:
        return onnx.parser.parse_model(text)
    except DecodeError as error:
        raise ValueError(f"it nests subgraphs or types over {MAX_SUBGRAPH_NESTING} deep") from error


def _other_format(start: bytes) -> str | None:
    return next((cause for mark, cause in _OTHER_FORMATS.items() if re.match(mark, start)), None)


def _no_model(name: str, cause: str) -> errors.InvalidProtobuf:
    return errors.InvalidProtobuf(f"{name} is not an ONNX model: {cause}")
