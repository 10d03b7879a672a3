"""Zeros after the last channel, which bring a convolution's operands to the widths that tensor cores need.

A padded activation stays in memory as it is, and the model's tensor becomes a view of its first channels. So one padded
convolution feeds the next with no kernel between them.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_gpu.device.device import AMPERE
from onnx_gpu.operators.sizes import Size, ceil_div
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.sizes.polynomial import example_of, plain
from onnx_gpu.providers.cuda.values.element_types import DType
from onnx_gpu.providers.cuda.values.memory import channels_last, dense_strides
from onnx_gpu.providers.cuda.values.scalars import Reduction, Scalar, all_of, choose, within
from onnx_gpu.providers.cuda.values.tensor import Coordinates, Tensor, define, derived_weight, in_buffer, lazy_ancestry
from onnx_gpu.providers.cuda.values.views import has_shape, narrow

_TENSOR_CORE_BYTES = 16


class ChannelPadded(Tensor):
    """A channels-last activation whose last channels are zeros. No formula reads it but that of its `trimmed` form."""


def tensor_core_width(channels: int, dtype: DType, builder: Builder) -> int:
    uses_tensor_cores = dtype.itemsize == 2 or (builder.allow_tf32 and builder.architecture >= AMPERE)
    multiple = _TENSOR_CORE_BYTES // dtype.itemsize if uses_tensor_cores else 1
    return int(ceil_div(channels, multiple)) * multiple


def trimmed(padded: ChannelPadded, channels: Size) -> Tensor:
    return narrow(padded, 1, 0, channels)


def padded_form(x: Tensor) -> ChannelPadded | None:
    """The tensor that `x` is the first channels of, if there is one."""
    source = x.formula.sources[0] if x.formula and x.formula.sources else None
    return source if isinstance(source, ChannelPadded) else None


def padded_input(x: Tensor, width: int, builder: Builder) -> Tensor:
    """`x` with `width` channels, if that takes no kernel besides the one that it needs anyway. Otherwise, `x`."""
    if found := padded_form(x):
        return found
    if not _needs_a_map_kernel(x, builder):
        return x
    padded = ChannelPadded((x.shape[0], width, *x.shape[2:]), x.dtype)
    padded.view = builder.store(_with_zeros(x, padded.shape), channels_last(x.rank))
    x.define(padded.__getitem__)  # for its other readers
    return padded


def padded_parameter(parameter: Tensor, shape: Sequence[Size], order: Sequence[int], builder: Builder) -> Tensor:
    """Weights or a bias, with zeros up to `shape`. A constant is padded as it is uploaded, with its axes in `order`."""
    if has_shape(parameter, shape):
        return parameter
    view = builder.view_of(parameter)
    if view is None or view.buffer.kind != "weight":
        return _with_zeros(parameter, shape)
    own, goal = tuple(map(int, parameter.shape)), tuple(map(int, shape))

    def make_array() -> NDArray[Any]:
        array = np.zeros(goal, parameter.dtype)
        array[tuple(map(slice, own))] = view.host_array(own)
        return array.transpose(order)

    layout = tuple(int(builder.guards.wrap(size)) for size in (view.offset, *view.strides))
    key = None if view.buffer.key is None else (view.buffer.key, "padded", layout, own, goal, tuple(order))
    return in_buffer(builder.store(derived_weight(goal, parameter.dtype, make_array, key)).buffer, goal, order)


def _needs_a_map_kernel(x: Tensor, builder: Builder) -> bool:
    """Before a library can read it. A kernel that reduces could not also pad."""
    view = builder.view_of(x)
    if view is None:
        return not any(
            each.prefers_memory or (each.formula and isinstance(each.formula.body, Reduction))
            for each in lazy_ancestry(x)
        )
    is_dense = view.strides == dense_strides(x.shape, channels_last(x.rank)) and view.offset == 0
    return view.buffer.kind == "external" or not is_dense


def _with_zeros(x: Tensor, shape: Sequence[Size]) -> Tensor:
    grown = [axis for axis, size in enumerate(shape) if example_of(size) != example_of(x.shape[axis])]

    def element(index: Coordinates) -> Scalar:
        return choose(all_of([within(index[axis], plain(x.shape[axis])) for axis in grown]), x[index], 0)

    return define(shape, x.dtype, element)
