"""Digests of all that a plan depends on: our own source, the segment, and the other arguments of lowering.

Records are described field by field, so a new field enters the key by itself, and one of an unknown type is refused.
"""

import dataclasses
import functools
import hashlib
import os
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_gpu import _util
from onnx_gpu.ir.structure import constant_of
from onnx_gpu.ir.types import has_type, type_of
from onnx_gpu.operators.attributes import decode_attributes
from onnx_gpu.operators.custom import CustomOperator, custom_operator
from onnx_gpu.operators.registry import Operation
from onnx_gpu.providers.cuda.planning.overflow import OverflowMonitor
from onnx_gpu.providers.cuda.planning.plain_data import NotPlainData
from onnx_gpu.providers.cuda.planning.segments import Segment

# The elements of a constant up to this size are always in the key. Hashing all would take longer than loading them, so
# a larger one counts only if lowering reads it, which it must do through its recipe.
MAX_KEYED_BYTES = 16 << 10

_PACKAGE = os.path.dirname(_util.__file__)
_SOURCE_SUFFIXES = ".py", ".pyc", ".cuh", ".npz"
_CLOCK_TICK_NS = 20_000_000  # a file's times come from a coarser clock

_LITERALS = frozenset([type(None), bool, int, float, str, bytes])
_SEQUENCES, _SETS = (tuple, list), (set, frozenset)
_FOLLOWING_FROM_THE_NODE = "function", "keywords", "host_positions", "needs"  # of an operation


def digest_of(description: object) -> str:
    return hashlib.sha256(ascii(description).encode()).hexdigest()[:32]


def digest_of_array(array: NDArray[Any]) -> str:
    if array.dtype.hasobject:
        return digest_of(array.tolist())
    return hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).hexdigest()[:32]


@functools.cache
def compiler_digest() -> str | None:
    """None if our files cannot be read, or may not be the code that runs."""
    digest = hashlib.sha256(repr([sys.version_info[:2], *(m.__version__ for m in (np, ml_dtypes, onnx, ir))]).encode())
    try:
        paths = sorted(_source_files())
        for path in paths:
            with open(path, "rb", buffering=0) as file:
                content = file.read()
            digest.update(os.fsencode(f"{path.removeprefix(_PACKAGE)} {len(content)}\n") + content)
    except OSError:
        return None
    return digest.hexdigest() if paths and not is_source_edited() else None


def is_source_edited() -> bool:
    """Since this process began to import it. A time in the future is that of a clock which differs from ours."""
    start, end = _util.IMPORTED_AT_NS - _CLOCK_TICK_NS, time.time_ns() + _CLOCK_TICK_NS
    try:
        return any(start <= os.stat(path).st_ctime_ns <= end for path in _source_files())
    except OSError:
        return True


def _source_files() -> Iterator[str]:
    for folder, inner, names in os.walk(_PACKAGE, followlinks=True):
        inner[:] = [name for name in inner if name != "__pycache__"]
        yield from (f"{folder}/{name}" for name in names if name.endswith(_SOURCE_SUFFIXES))


class SegmentKey:
    """Nodes and values are numbered as they are met, so equal segments of two processes are described alike."""

    def __init__(self, segment: Segment) -> None:
        self._nodes = {operation.node: number for number, operation in enumerate(segment.all_operations)}
        self._values: dict[ir.Value, int] = {}
        nodes = [self._node(node) for node in self._nodes]
        declared = [[getattr(size, "value", size) for size in each.shape or ()] for each in segment.inputs]
        self._structure = digest_of([nodes, self._plain(segment), declared, list(map(self._value, self._values))])
        self.constants = [array for value in self._values if (array := constant_of(value)) is not None]

    def with_arguments(self, *arguments: object) -> str:
        """The constants are hashed each time, since they may lie in a mapped file, or in an array of the caller's."""
        contents = [digest_of_array(array) for array in self.constants if array.nbytes <= MAX_KEYED_BYTES]
        return digest_of([self._structure, contents, self._plain(arguments)])

    def _node(self, node: ir.Node) -> object:
        attributes = decode_attributes(node) if node.attributes else None
        details = node.inputs, tuple(node.outputs), attributes, custom_operator(node)
        return node.domain, node.op_type, node.version, node.name, self._plain(details)

    def _value(self, value: ir.Value) -> object:
        """With its readers outside the segment, since they decide what is rounded and what is kept."""
        outside = [use for use in value.uses() if use.node not in self._nodes]
        readers = sorted([(node.domain, node.op_type, at, len(node.outputs)) for node, at in outside])
        array, kind = constant_of(value), _spelt(type_of(value)) if has_type(value) else None
        shape = None if array is None else array.shape
        return value.name, kind, shape, value.is_graph_input(), value.is_graph_output(), readers

    def _plain(self, value: Any) -> object:
        kind: Any = type(value)
        if kind is ir.Value:
            return self._values.setdefault(value, len(self._values))
        if kind in _LITERALS:
            return value.hex() if kind is float else value
        if isinstance(value, _SEQUENCES):
            return [*map(self._plain, value)]
        if kind is ir.Node:
            return self._nodes.get(value, -1)
        if isinstance(value, _SETS):
            return sorted(map(self._plain, value), key=ascii) if value else ()
        if fields := _keyed_fields(kind):
            return [kind.__name__, *[self._plain(getattr(value, name)) for name in fields]]
        if isinstance(value, Mapping):
            return sorted(map(self._plain, value.items()), key=ascii)
        if isinstance(value, np.ndarray):
            return value.dtype.name, value.shape, digest_of_array(value)
        if isinstance(value, np.dtype):
            return value.name
        if isinstance(value, ir.Graph):  # a branch of an inlined If, whose nodes are the segment's
            return None
        if isinstance(value, OverflowMonitor):
            return value.locates, [node in value.converted for node in self._nodes]
        if isinstance(value, CustomOperator):
            return repr((value.kernel, value.output_types, value.attribute_types))
        raise NotPlainData(f"a {kind.__name__} cannot be part of a plan's key")


_spelt = functools.cache(str)


@functools.cache
def _keyed_fields(kind: Any) -> list[str]:
    skipped = _FOLLOWING_FROM_THE_NODE if issubclass(kind, Operation) else ()
    if kind is CustomOperator or not dataclasses.is_dataclass(kind):
        return []
    return [field.name for field in dataclasses.fields(kind) if field.name not in skipped]
