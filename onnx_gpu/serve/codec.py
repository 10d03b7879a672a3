"""Turns the body of an infer request into a feed, and the results into the body of its answer."""

import functools
import json
import math
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import orjson

from onnx_gpu.serve import tensors
from onnx_gpu.serve.refusal import Refusal, malformed, quoted
from onnx_gpu.serve.signature import Signature, TensorSpec
from onnx_gpu.serve.tensors import Array

_MAX_AXES = 32
_LONGEST_CACHED_HEADER = 4096
_CACHED_HEADERS = 256
# An id differs each time, so where it comes first, as in tritonclient's JSON, it is kept out of the cache's key.
_LEADING_ID = re.compile(rb'\{"id": ?"([\w .:/-]*)",(?= ?")')
_UNSUPPORTED_PARAMETERS = frozenset({"shared_memory_region", "classification"})


class _BinaryInput(NamedTuple):
    spec: TensorSpec
    shape: tuple[int, ...]
    start: int  # after the JSON
    end: int


@dataclass(slots=True)
class Header:
    """The JSON part of a request, checked against the model. Requests may share one, so it never changes."""

    request_id: str | None
    json_inputs: dict[str, Array]
    binary_inputs: list[_BinaryInput]
    binary_length: int
    output_names: tuple[str, ...]
    binary_outputs: tuple[bool, ...]
    rows: int  # 1 where the model has no batch axis
    batch_key: Hashable  # equal for requests that can share a run


class Codec:
    def __init__(self, name: str, version: str, signature: Signature) -> None:
        self._identity = {"model_name": name, "model_version": version}
        self._signature = signature
        self._all_outputs = tuple(signature.outputs)
        # A client of binary tensors mostly sends the same JSON again and again, and gets the same back.
        self._parse_cached = functools.lru_cache(_CACHED_HEADERS)(self._parse_header)
        self._binary_answer_header = functools.lru_cache(_CACHED_HEADERS)(self._write_binary_answer_header)

    def decode(self, body: bytes, json_length: int | None) -> tuple[Header, dict[str, Array], str | None]:
        """The header, the feed and the request's id."""
        request_id = None
        if json_length is None or json_length == len(body):
            header, json_length = self._parse_header(body), len(body)
        elif json_length > len(body):
            raise malformed(f"Inference-Header-Content-Length is {json_length}, but the body has {len(body)} bytes")
        elif json_length > _LONGEST_CACHED_HEADER:
            header = self._parse_header(body[:json_length])
        elif leading := _LEADING_ID.match(body, 0, json_length):
            header, request_id = self._parse_cached(b"{" + body[leading.end() : json_length]), leading[1].decode()
        else:
            header = self._parse_cached(body[:json_length])
        if json_length + header.binary_length != len(body):
            raise _wrong_length(header, len(body) - json_length)
        feed = header.json_inputs.copy()
        for spec, shape, start, end in header.binary_inputs:
            try:  # from a copy, which is aligned
                feed[spec.name] = tensors.from_binary(body[json_length + start : json_length + end], spec, shape)
            except ValueError as error:
                raise malformed(f"input {spec.name!r}: {error}") from None
        return header, feed, request_id if header.request_id is None else header.request_id

    def encode(self, header: Header, results: Sequence[Array], request_id: str | None) -> tuple[bytes, int | None]:
        """The body, and the length of its JSON if binary data follows that."""
        if False in header.binary_outputs:
            return self._encode_any(header, results, request_id)
        parts, extents = [b""], []
        for array in results:
            if array is None:
                return self._encode_any(header, results, request_id)
            parts.append(raw := tensors.to_binary(array))
            extents.append((array.shape, len(raw)))
        text = self._binary_answer_header(header.output_names, tuple(extents))
        parts[0] = text if request_id is None else b'{"id":%b,%b' % (orjson.dumps(request_id), text[1:])
        return b"".join(parts), len(parts[0])

    def _encode_any(
        self, header: Header, results: Sequence[Array | None], request_id: str | None
    ) -> tuple[bytes, int | None]:
        outputs, parts, has_lists = [], [], False
        for name, is_binary, array in zip(header.output_names, header.binary_outputs, results, strict=True):
            if array is None:  # an optional output without a value
                continue
            if is_binary:
                parts.append(raw := tensors.to_binary(array))
                outputs.append(self._describe(name, array.shape, parameters={"binary_data_size": len(raw)}))
                continue
            try:
                data = tensors.to_json(array)
            except ValueError as error:
                raise malformed(f"output {name!r}: {error}") from None
            has_lists |= isinstance(data, list)
            outputs.append(self._describe(name, array.shape, data=data))
        answer: dict[str, Any] = {**self._identity, "outputs": outputs}
        if request_id is not None:
            answer["id"] = request_id
        if has_lists:  # orjson would write null for NaN and the infinities
            text = json.dumps(answer, separators=(",", ":"), default=lambda array: array.tolist()).encode()
        else:
            text = orjson.dumps(answer, option=orjson.OPT_SERIALIZE_NUMPY)
        return (b"".join([text, *parts]), len(text)) if parts else (text, None)

    def _write_binary_answer_header(
        self, names: tuple[str, ...], extents: tuple[tuple[tuple[int, ...], int], ...]
    ) -> bytes:
        outputs = [
            self._describe(name, shape, parameters={"binary_data_size": size})
            for name, (shape, size) in zip(names, extents, strict=True)
        ]
        return orjson.dumps({**self._identity, "outputs": outputs})

    def _describe(self, name: str, shape: tuple[int, ...], **content: object) -> dict[str, object]:
        return {"name": name, "datatype": self._signature.outputs[name].datatype, "shape": shape, **content}

    def _parse_header(self, text: bytes) -> Header:
        request = parse_object(text)
        request_id = request.get("id")
        if request_id is not None and not _is_text(request_id):
            raise malformed(f"id must be a string, not {quoted(request_id)}")
        json_inputs, binary_inputs, shapes, end = {}, [], {}, 0
        for entry in _entries(request, "inputs"):
            spec = _find(self._signature.inputs, entry, "input")
            if spec.name in shapes:
                raise malformed(f"input {spec.name!r} is given twice")
            try:
                shapes[spec.name] = shape = _checked_shape(entry, spec)
                if (size := _binary_size(entry, spec, shape)) is None:
                    json_inputs[spec.name] = tensors.from_json(entry["data"], spec, shape)
                else:
                    binary_inputs.append(_BinaryInput(spec, shape, end, end + size))
                    end += size
            except ValueError as error:
                raise malformed(f"input {spec.name!r}: {error}") from None
        if missing := self._signature.required.difference(shapes):
            raise malformed(f"the request lacks input {', '.join(map(repr, sorted(missing)))}")
        names, are_binary = self._wanted_outputs(request)
        rows, key = 1, None
        if self._signature.max_batch_size:
            rows = self._count_rows(shapes)
            key = frozenset([(name, shape[1:]) for name, shape in shapes.items()]), names
        return Header(request_id, json_inputs, binary_inputs, end, names, are_binary, rows, key)

    def _wanted_outputs(self, request: dict[str, Any]) -> tuple[tuple[str, ...], tuple[bool, ...]]:
        try:
            by_default = _switch(request, "binary_data_output", False)
        except ValueError as error:
            raise malformed(f"the request: {error}") from None
        wanted = {}
        for entry in _entries(request, "outputs"):
            name = _find(self._signature.outputs, entry, "output").name
            if name in wanted:
                raise malformed(f"output {name!r} is asked for twice")
            try:
                wanted[name] = _switch(entry, "binary_data", by_default)
            except ValueError as error:
                raise malformed(f"output {name!r}: {error}") from None
        if not wanted:
            return self._all_outputs, (by_default,) * len(self._all_outputs)
        return tuple(wanted), tuple(wanted.values())

    def _count_rows(self, shapes: dict[str, tuple[int, ...]]) -> int:
        first, most = next(iter(shapes)), self._signature.max_batch_size
        for name, shape in shapes.items():
            if not shape or not 1 <= shape[0] <= most:
                raise malformed(f"input {name!r}: shape {list(shape)} must start with a batch size of 1 to {most}")
            if shape[0] != shapes[first][0]:
                raise malformed(f"input {name!r}: it has {shape[0]} rows, but {first!r} has {shapes[first][0]}")
        return shapes[first][0]


def parse_object(text: bytes) -> dict[str, Any]:
    try:
        try:
            parsed = orjson.loads(text)
        except orjson.JSONDecodeError:
            # Slower, but it takes the NaN and Infinity that clients write.
            parsed = json.loads(text.decode("utf-8-sig"), parse_float=_parse_finite)
    except UnicodeDecodeError:
        raise malformed("the body is not JSON; binary tensors need Inference-Header-Content-Length") from None
    except (ValueError, RecursionError) as error:
        raise malformed(f"the body is not JSON: {error}") from None
    if type(parsed) is not dict:
        raise malformed(f"the body must be a JSON object, not {quoted(parsed)}")
    return parsed


def _parse_finite(literal: str) -> float:
    if math.isinf(number := float(literal)):
        raise malformed(f"the body has a number outside the range of every datatype: {quoted(literal)}")
    return number


def _is_text(value: object) -> bool:
    return type(value) is str and (value.isascii() or value.encode(errors="replace").decode() == value)


def _entries(request: dict[str, Any], field: str) -> list[Any]:
    entries = request.get(field)
    if entries is not None and type(entries) is not list:
        raise malformed(f"{field} must be a list, not {quoted(entries)}")
    return entries or []


def _find(specs: dict[str, TensorSpec], entry: Any, role: str) -> TensorSpec:
    name = entry.get("name") if type(entry) is dict else None
    if type(name) is not str:
        raise malformed(f"each {role} must be an object with a name, not {quoted(entry)}")
    if name not in specs:
        raise malformed(f"the model has no {role} {quoted(name)}; its {role}s are {list(specs)}")
    return specs[name]


def _parameters(entry: dict[str, Any]) -> dict[str, Any]:
    parameters = entry.get("parameters")
    if parameters is None:
        return {}
    if type(parameters) is not dict:
        raise ValueError(f"its parameters must be an object, not {quoted(parameters)}")
    for name in _UNSUPPORTED_PARAMETERS:
        if parameters.get(name):
            raise ValueError(f"the parameter {name} is not supported")
    return parameters


def _switch(entry: dict[str, Any], name: str, default: bool) -> bool:
    value = _parameters(entry).get(name, default)
    if type(value) is not bool:
        raise ValueError(f"{name} must be true or false, not {quoted(value)}")
    return value


def _checked_shape(entry: dict[str, Any], spec: TensorSpec) -> tuple[int, ...]:
    if entry.get("datatype") != spec.datatype:
        raise ValueError(f"its datatype is {quoted(entry.get('datatype'))}, but the model wants {spec.datatype}")
    shape = entry.get("shape")
    if type(shape) is not list or len(shape) > _MAX_AXES:
        raise ValueError(f"its shape must be a list of at most {_MAX_AXES} sizes, not {quoted(shape)}")
    declared = spec.shape
    if declared == () and shape == [1]:  # Triton has no scalars, so its clients send this
        return ()
    fits = declared is None or len(shape) == len(declared)
    for axis, size in enumerate(shape):
        if type(size) is not int or not 0 <= size < 2**63:
            raise ValueError(f"its shape must be a list of whole numbers from 0, not {quoted(shape)}")
        fits = fits and (declared is None or declared[axis] in (-1, size))
    if not fits:
        raise ValueError(f"its shape is {shape}, but the model wants {spec.listed_shape}")
    return tuple(shape)


def _binary_size(entry: dict[str, Any], spec: TensorSpec, shape: tuple[int, ...]) -> int | None:
    size = _parameters(entry).get("binary_data_size")
    if (size is None) == (entry.get("data") is None):
        raise ValueError("it must have either data or the parameter binary_data_size")
    if size is None:
        return None
    if type(size) is not int or size < 0:
        raise ValueError(f"binary_data_size must be a number of bytes, not {quoted(size)}")
    if not spec.dtype.hasobject and size != (needed := math.prod(shape) * spec.dtype.itemsize):
        raise ValueError(f"shape {list(shape)} of {spec.datatype} is {needed} bytes, but binary_data_size is {size}")
    return size


def _wrong_length(header: Header, length: int) -> Refusal:
    for spec, _, start, end in header.binary_inputs:
        if end > length:
            return malformed(f"input {spec.name!r}: the body ends after {length - start} of its {end - start} bytes")
    return malformed(f"the body has {length - header.binary_length} bytes that belong to no input")
