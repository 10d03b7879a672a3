"""Sliding windows: the padding and output sizes of convolutions and pools."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from onnx_gpu.operators.shapes import same_size
from onnx_gpu.operators.sizes import Shape, Size, ceil_div


class WindowAttributes(NamedTuple):
    """Those of all convolutions and pools. Each operator has some, and an empty list stands for the defaults."""

    auto_pad: str = "NOTSET"
    kernel_shape: Sequence[int] = ()
    pads: Sequence[int] = ()
    strides: Sequence[int] = ()
    dilations: Sequence[int] = ()
    ceil_mode: int = 0
    group: int = 1
    output_padding: Sequence[int] = ()
    output_shape: Sequence[int] = ()


@dataclass(frozen=True, eq=False)
class Window:
    """Along each spatial axis, output `o` and tap `t` meet input `o * stride + t * dilation - pads_before`.

    For a transposed convolution, exchange input and output; its padding crops the output, and may be negative.
    With `ceil_mode` a pool's last window may reach beyond `pads_after`.
    """

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads_before: Shape
    pads_after: Shape
    output: Shape


def sliding_window(spatial: Sequence[Size], attributes: WindowAttributes) -> Window:
    kernel, strides, dilations, pads = _checked_lists(len(spatial), attributes)
    auto_pad, ceil_mode = attributes.auto_pad, attributes.ceil_mode
    axes = []
    for axis, (size, stride) in enumerate(zip(spatial, strides, strict=True)):
        reach = (kernel[axis] - 1) * dilations[axis] + 1
        if auto_pad.startswith("SAME"):
            output = ceil_div(size, stride)
            axes.append((*_split_padding(max((output - 1) * stride + reach - size, 0), auto_pad), output))
            continue
        before, after = pads[axis], pads[axis + len(spatial)]
        room = size + before + after - reach
        output = (ceil_div(room, stride) if ceil_mode else room // stride) + 1
        if ceil_mode and (output - 1) * stride >= size + before:  # that window would start in the end padding
            output -= 1
        if output < 0:
            raise ValueError(f"a window of {reach} does not fit spatial axis {axis}, of padded size {room + reach}")
        axes.append((before, after, output))
    return Window(kernel, strides, dilations, *zip(*axes, strict=True))


def transposed_window(spatial: Sequence[Size], attributes: WindowAttributes) -> Window:
    """`pads_after` is net of `output_padding`."""
    rank, auto_pad, output_shape = len(spatial), attributes.auto_pad, attributes.output_shape
    kernel, strides, dilations, pads = _checked_lists(rank, attributes)
    extra = _per_axis("output_padding", attributes.output_padding, rank, default=0)
    if output_shape and len(output_shape) not in (rank, rank + 2):
        raise ValueError(f"output_shape has {len(output_shape)} values for {rank} spatial axes")
    axes = []
    for axis, (size, stride) in enumerate(zip(spatial, strides, strict=True)):
        full = (size - 1) * stride + (kernel[axis] - 1) * dilations[axis] + 1
        if output_shape or auto_pad.startswith("SAME"):
            output = output_shape[axis - rank] if output_shape else size * stride
            before, _ = _split_padding(max(full + extra[axis] - output, 0), auto_pad)
        else:
            before = pads[axis]
            output = full + extra[axis] - before - pads[axis + rank]
        if output < 0:
            raise ValueError(f"the padding leaves a negative size on spatial axis {axis}")
        axes.append((before, full - before - output, output))
    return Window(kernel, strides, dilations, *zip(*axes, strict=True))


def convolution_window(
    x: Shape, w: Shape, bias: Shape | None, attributes: WindowAttributes, transposed: bool = False
) -> Window:
    """Check that the shapes of a convolution's inputs fit together. The weights give the kernel's."""
    group, kernel_shape = attributes.group, attributes.kernel_shape
    if len(x) < 3 or len(w) != len(x):
        raise ValueError("the input and the weights must have one rank, of at least 3")
    if group < 1 or w[0] % group != 0:
        raise ValueError(f"group {group} does not divide the weights' {w[0]} channels")
    same_size(x[1], w[0] if transposed else w[1] * group, "the channels of the input and of the weights")
    if bias is not None and tuple(bias) != (w[1] * group if transposed else w[0],):
        raise ValueError(f"the bias must have one value for each output channel, not shape {list(bias)}")
    kernel = tuple(map(int, w[2:]))
    if kernel_shape and tuple(kernel_shape) != kernel:
        raise ValueError(f"kernel_shape {list(kernel_shape)} differs from the weights' {list(kernel)}")
    return (transposed_window if transposed else sliding_window)(x[2:], attributes._replace(kernel_shape=kernel))


def _checked_lists(rank: int, attributes: WindowAttributes) -> tuple[tuple[int, ...], ...]:
    if rank < 1:
        raise ValueError("the input must have a batch axis, a channel axis and at least one more")
    if (auto_pad := attributes.auto_pad) not in ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ValueError(f"auto_pad cannot be {auto_pad!r}")
    return (
        _per_axis("kernel_shape", attributes.kernel_shape, rank, default=1),
        _per_axis("strides", attributes.strides, rank, default=1),
        _per_axis("dilations", attributes.dilations, rank, default=1),
        _per_axis("pads", () if auto_pad == "VALID" else attributes.pads, 2 * rank, default=0),
    )


def _per_axis(name: str, values: Sequence[int], count: int, default: int) -> tuple[int, ...]:
    """Each of these attributes' default is also its least value."""
    if not values:
        return (default,) * count
    if len(values) != count or min(values) < default:
        raise ValueError(f"{name} must be {count} values of at least {default}, not {list(values)}")
    return tuple(values)


def _split_padding(total: Size, auto_pad: str) -> tuple[Size, Size]:
    smaller = total // 2
    return (smaller, total - smaller) if auto_pad == "SAME_UPPER" else (total - smaller, smaller)
