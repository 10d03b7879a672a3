"""Operators whose output sizes depend on the data: NonZero, Compress, Unique and NonMaxSuppression.

The lowering function of one returns every output of its schema at the largest size that it can have, and then the
count, an int64 tensor of shape [1]. Here the node becomes two operations: that function, and one that trims its
results. The second needs the count on the host, so a segment ends between them, and the trimming fuses into whatever
reads the outputs.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from onnx_gpu.ir.structure import is_operator
from onnx_gpu.ir.types import ValueType, set_type, tensor_type, type_of
from onnx_gpu.operators.registry import Operation
from onnx_gpu.operators.shapes import normalize_axis
from onnx_gpu.providers.cuda.values import views
from onnx_gpu.providers.cuda.values.element_types import INT64
from onnx_gpu.providers.cuda.values.tensor import Tensor


def split_at_count(operation: Operation) -> list[Operation]:
    """The operations that stand for this one. That is itself, unless the data decides its sizes."""
    axes = _counted_axes(operation)
    if axes is None:
        return [operation]
    node = operation.node
    counted = {value: axis for value, axis in zip(node.outputs, axes, strict=False) if value.name and axis is not None}
    padded = {value: _new_value(f"{value.name} (untrimmed)", type_of(value)) for value in counted}
    count = _new_value(f"{node.name} (count)", tensor_type(INT64))
    omitted = [ir.Value(name="") for _ in axes[len(node.outputs) :]]
    compute = dataclasses.replace(operation, outputs=(*(padded.get(v, v) for v in node.outputs), *omitted, count))
    inputs = (count, *padded.values())
    trim = Operation(
        ir.Node(node.domain, node.op_type, inputs, name=node.name, num_outputs=0),
        functools.partial(_trim, axes=list(counted.values())),
        inputs,
        outputs=tuple(counted),
        keywords={},
        host_positions=frozenset([0]),
        needs=frozenset(),
    )
    return [compute, trim] if counted else [compute]


def _counted_axes(operation: Operation) -> list[int | None] | None:
    """For each output of the schema, the axis whose size is the count."""
    axis = operation.keywords.get("axis") or 0
    by_operator: dict[str, list[int | None]] = {
        "NonZero": [1],
        "Compress": [axis],
        "Unique": [axis, 0, None, 0],
        "NonMaxSuppression": [0],
    }
    return by_operator[operation.node.op_type] if is_operator(operation.node, *by_operator) else None


def _trim(count: NDArray[Any], *padded: Tensor, axes: Sequence[int]) -> tuple[Tensor, ...]:
    length = count.item()
    return tuple(
        views.narrow(tensor, normalize_axis(axis, tensor.rank), 0, length)
        for tensor, axis in zip(padded, axes, strict=True)
    )


def _new_value(name: str, value_type: ValueType) -> ir.Value:
    value = ir.Value(name=name)
    set_type(value, value_type)
    return value
