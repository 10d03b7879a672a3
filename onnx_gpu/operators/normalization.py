"""What the inputs and attributes of the normalisations must satisfy."""

from collections.abc import Sequence

from onnx_gpu.operators.shapes import aligned_at_axis, reduced_axes
from onnx_gpu.operators.sizes import Shape, Size


def channel_count(x: Sequence[Size]) -> Size:
    if len(x) < 2:
        raise ValueError("the input must have a batch axis and a channel axis")
    return x[1]


def spatial_axes(x: Sequence[Size]) -> tuple[int, ...]:
    channel_count(x)
    return tuple(range(2, len(x)))


def per_channel_shape(x: Sequence[Size], values: Sequence[Size], name: str) -> Shape:
    """The shape in which `values` broadcast along the channels of `x`."""
    if tuple(values) != (channel_count(x),):
        raise ValueError(f"{name} must have one value for each of {x[1]} channels")
    return aligned_at_axis(values, len(x), 1)


def channels_per_group(x: Sequence[Size], num_groups: int) -> Size:
    channels = channel_count(x)
    if num_groups < 1 or channels % num_groups:
        raise ValueError(f"num_groups {num_groups} does not divide {channels} channels")
    return channels // num_groups


def mean_variance_axes(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    """MeanVarianceNormalization's default axes suit rank 4. As in onnxruntime, a lower rank skips those it lacks."""
    return reduced_axes([axis for axis in axes if axis < rank] or axes, rank, noop_with_empty_axes=0)


def check_norm_order(p: int) -> None:
    if p not in (1, 2):
        raise ValueError(f"p must be 1 or 2, not {p}")


def response_window(size: int) -> tuple[int, int]:
    """How many channels LRN's window has below its own, and above. An even one reaches further up."""
    if size < 1:
        raise ValueError(f"size must be positive, not {size}")
    return (size - 1) // 2, size // 2
