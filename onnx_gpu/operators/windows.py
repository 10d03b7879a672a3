"""Sliding windows: the padding and output sizes of convolutions and pools."""

from collections.abc import Sequence
from dataclasses import dataclass

from onnx_gpu.operators.shapes import same_size
from onnx_gpu.operators.sizes import Shape, Size, ceil_div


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


def sliding_window(
    spatial: Sequence[Size],
    kernel: Sequence[int],
    *,
    auto_pad: str = "NOTSET",
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    ceil_mode: int = 0,
) -> Window:
    kernel, strides, dilations, pads = _checked_attributes(len(spatial), kernel, strides, dilations, pads, auto_pad)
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


def pool_window(
    shape: Sequence[Size],
    kernel: Sequence[int],
    auto_pad: str,
    pads: Sequence[int] | None,
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    ceil_mode: int,
) -> Window:
    """The window over a whole input shape, from the attributes that all pools have."""
    return sliding_window(
        shape[2:], kernel, auto_pad=auto_pad, pads=pads, strides=strides, dilations=dilations, ceil_mode=ceil_mode
    )


def transposed_window(
    spatial: Sequence[Size],
    kernel: Sequence[int],
    *,
    auto_pad: str = "NOTSET",
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
) -> Window:
    """`pads_after` is net of `output_padding`."""
    rank = len(spatial)
    kernel, strides, dilations, pads = _checked_attributes(rank, kernel, strides, dilations, pads, auto_pad)
    extra = _per_axis("output_padding", output_padding, rank, default=0)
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


def convolution_kernel(
    x: Sequence[Size],
    w: Sequence[Size],
    bias: Sequence[Size] | None,
    group: int,
    kernel_shape: Sequence[int] | None,
    transposed: bool = False,
) -> tuple[int, ...]:
    """Check that the shapes of a convolution's inputs fit together, and return the kernel's."""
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
    return kernel


def _checked_attributes(
    rank: int,
    kernel: Sequence[int],
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    pads: Sequence[int] | None,
    auto_pad: str,
) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
    if rank < 1:
        raise ValueError("the input must have a batch axis, a channel axis and at least one more")
    if auto_pad not in ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ValueError(f"auto_pad cannot be {auto_pad!r}")
    return (
        _per_axis("kernel_shape", kernel, rank, default=1),
        _per_axis("strides", strides, rank, default=1),
        _per_axis("dilations", dilations, rank, default=1),
        _per_axis("pads", None if auto_pad == "VALID" else pads, 2 * rank, default=0),
    )


def _per_axis(name: str, values: Sequence[int] | None, count: int, default: int) -> tuple[int, ...]:
    """Each of these attributes' default is also its least value."""
    if not values:
        return (default,) * count
    if len(values) != count or min(values) < default:
        raise ValueError(f"{name} must be {count} values of at least {default}, not {list(values)}")
    return tuple(values)


def _split_padding(total: Size, auto_pad: str) -> tuple[Size, Size]:
    smaller = total // 2
    return (smaller, total - smaller) if auto_pad == "SAME_UPPER" else (total - smaller, smaller)
