"""Weights that the host derives from the model's, as it uploads them."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from numpy.typing import NDArray

from onnx_gpu.providers.cuda.values.element_types import DType
from onnx_gpu.providers.cuda.values.memory import Buffer, View
from onnx_gpu.providers.cuda.values.tensor import Tensor, element_count, in_buffer


def derived_weight(shape: Sequence[int], dtype: DType, make_array: Callable[[], NDArray[Any]], key: Hashable) -> Tensor:
    """A constant that is padded, joined or converted from others, as it is uploaded."""
    return in_buffer(Buffer("weight", dtype, math.prod(shape), key=key, make_array=make_array), shape)


def repacked(tensor: Tensor, view: View, order: Sequence[int]) -> Tensor | None:
    """A weight in another layout. The host rearranges it once, as it uploads it."""
    source, layout = view.buffer, (view.offset, *view.strides, *tensor.shape)
    if source.kind != "weight" or not all(isinstance(size, int) for size in layout):
        return None

    def rearranged() -> NDArray[Any]:
        return view.host_array(tensor.shape).transpose(order)

    key = None if source.key is None else (source.key, layout, tuple(order))
    if source.array is None:
        packed = Buffer("weight", source.dtype, element_count(tensor), key=key, make_array=rearranged)
    else:
        packed = Buffer("weight", source.dtype, element_count(tensor), key=key, array=rearranged())
    return in_buffer(packed, tensor.shape, order)
