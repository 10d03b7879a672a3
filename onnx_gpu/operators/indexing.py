"""What the shapes of a gather's or a scatter's inputs must satisfy."""

from collections.abc import Sequence

from onnx_gpu.operators.shapes import normalize_axis
from onnx_gpu.operators.sizes import Size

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
