"""Tables that an operator derives from its node's attributes and constants, built at the first run and kept."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import onnx_ir as ir

from onnx_gpu.ir.structure import constant_of

_Table = TypeVar("_Table")
_KEY = "cpu_tables"


def prepared(node: ir.Node, build: Callable[[], _Table], from_inputs: Iterable[int] = ()) -> _Table:
    """`build()`, remembered if the inputs that it reads are all constants. Two threads may both build; either wins."""
    if _KEY in node.meta:
        kept: _Table = node.meta[_KEY]
        return kept
    table = build()
    sources = [node.inputs[position] for position in from_inputs if position < len(node.inputs)]
    if all(value is None or constant_of(value) is not None for value in sources):
        node.meta[_KEY] = table
    return table
