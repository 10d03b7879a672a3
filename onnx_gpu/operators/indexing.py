"""What the inputs of a gather, a scatter, a selection or a classification loss must satisfy."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from onnx_gpu.operators.inputs import one_of
from onnx_gpu.operators.shapes import checked_shape, normalize_axis
from onnx_gpu.operators.sizes import Shape, Size
from onnx_gpu.operators.windows import WindowAttributes, transposed_window

SCATTER_REDUCTIONS = ("none", "add", "mul", "max", "min", "mean")


def element_axis(data: Sequence[Size], indices: Sequence[Size], axis: int) -> int:
    """The normalised axis of GatherElements or ScatterElements. On the others, the indices may be the smaller."""
    axis = normalize_axis(axis, len(data))
    if len(indices) != len(data):
        raise ValueError("the data and the indices must have one rank")
    for other, (size, wanted) in enumerate(zip(data, indices, strict=True)):
        if other != axis and wanted > size:
            raise ValueError(f"the indices are larger than the data on axis {other}")
    return axis


def scatter_nd_depth(data: Sequence[Size], indices: Sequence[Size], updates: Sequence[Size]) -> int:
    """How many coordinates each index has."""
    if not indices or int(indices[-1]) > len(data):
        raise ValueError("the last axis of the indices must hold at most one coordinate for each axis of the data")
    depth = int(indices[-1])
    check_updates(updates, (*indices[:-1], *data[depth:]))
    return depth


def check_updates(updates: Sequence[Size], wanted: Sequence[Size]) -> None:
    if tuple(updates) != tuple(wanted):
        raise ValueError(f"the updates must have shape {list(wanted)}")


def check_reduction(reduction: str) -> None:
    if reduction not in SCATTER_REDUCTIONS:
        raise ValueError(f"reduction cannot be {reduction!r}")


def check_has_mean(dtype: np.dtype[Any]) -> None:
    if dtype.kind in "Obc":
        raise ValueError("only integers and floats have a mean")


def unpooled_shape(
    x: Shape, indices: Shape, output_shape: Sequence[Size] | None, attributes: WindowAttributes
) -> Shape:
    if tuple(indices) != tuple(x):
        raise ValueError("the values and the indices must have one shape")
    window = transposed_window(x[2:], attributes)
    if output_shape is None:
        return (*x[:2], *window.output)
    shape = checked_shape(output_shape)
    if len(shape) != len(x):
        raise ValueError(f"output_shape must have {len(x)} values, not {len(shape)}")
    return shape


def check_top_k(count: Size, size: Size) -> None:
    if not 0 <= count <= size:
        raise ValueError(f"k must be between 0 and the axis's size of {size}, not {count}")


def check_compress_condition(condition: Sequence[Size]) -> None:
    if len(condition) != 1:
        raise ValueError("the condition must have rank 1")


class Loss(NamedTuple):
    reduction: str
    ignore_index: int | None = None


def check_loss(x: Sequence[Size], target: Sequence[Size], class_weights: Sequence[Size] | None, loss: Loss) -> None:
    one_of("reduction", loss.reduction, "none", "sum", "mean")
    if len(x) < 2 or tuple(target) != (x[0], *x[2:]):
        raise ValueError("the target must have the input's shape, without the class axis")
    if class_weights is not None and tuple(class_weights) != (x[1],):
        raise ValueError(f"there must be a weight for each of the {x[1]} classes")
