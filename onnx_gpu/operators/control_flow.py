"""The lengths, axes and directions of Loop, Scan and SequenceMap."""

from collections.abc import Sequence

import onnx_ir as ir

from onnx_gpu.ir.structure import constant_of
from onnx_gpu.operators.shapes import same_size
from onnx_gpu.operators.sizes import Size


def empty_scan_shape(body_output: ir.Value) -> tuple[int, ...]:
    """A scan output after no iteration. Only the body's declaration can tell the other sizes; an unknown one is 0."""
    if (constant := constant_of(body_output)) is not None:
        return (0, *constant.shape)
    return (0, *(max(size, 0) if isinstance(size, int) else 0 for size in body_output.shape or ()))


def scan_state_count(input_count: int, num_scan_inputs: int) -> int:
    if not 1 <= num_scan_inputs <= input_count:
        raise ValueError(f"num_scan_inputs must be between 1 and {input_count}, not {num_scan_inputs}")
    return input_count - num_scan_inputs


def scan_length(lengths: Sequence[Size]) -> Size:
    for length in lengths[1:]:
        same_size(lengths[0], length, "the lengths of the scanned inputs")
    return lengths[0]


def per_scan_value(name: str, values: Sequence[int] | None, count: int) -> Sequence[int]:
    """One of Scan's lists of axes or directions, which default to zeros."""
    if values and len(values) != count:
        raise ValueError(f"{name} must have {count} values, not {len(values)}")
    return values or (0,) * count
