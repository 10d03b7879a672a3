"""Rearranging and mapping tensors. All of it is lazy: it only changes how an element is found."""

from collections.abc import Callable, Sequence

from onnx_gpu.operators.shapes import broadcast_shapes, check_broadcasts_to
from onnx_gpu.operators.sizes import Size
from onnx_gpu.providers.cuda.sizes.division import ravel, unravel
from onnx_gpu.providers.cuda.sizes.polynomial import example_of, plain
from onnx_gpu.providers.cuda.values.element_types import DType, compute_type, is_narrow
from onnx_gpu.providers.cuda.values.scalars import Number, Scalar, cast
from onnx_gpu.providers.cuda.values.tensor import Coordinates, Tensor, define


def has_shape(tensor: Tensor, shape: Sequence[Size]) -> bool:
    """Whether the shapes are the same expressions, which records no guard."""
    return list(map(plain, tensor.shape)) == list(map(plain, shape))


def reshape(tensor: Tensor, shape: Sequence[Size]) -> Tensor:
    if has_shape(tensor, shape):
        return tensor
    return define(shape, tensor.dtype, lambda index: tensor[unravel(ravel(index, shape), tensor.shape)])


def transpose(tensor: Tensor, order: Sequence[int]) -> Tensor:
    if list(order) == list(range(tensor.rank)):
        return tensor
    shape = [tensor.shape[axis] for axis in order]
    return define(shape, tensor.dtype, lambda index: tensor[[index[order.index(axis)] for axis in range(len(order))]])


def swap_last_axes(x: Tensor) -> Tensor:
    return transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


def narrow(tensor: Tensor, axis: int, start: Size, length: Size) -> Tensor:
    shape = (*tensor.shape[:axis], length, *tensor.shape[axis + 1 :])
    return define(shape, tensor.dtype, lambda index: tensor[(*index[:axis], index[axis] + start, *index[axis + 1 :])])


def broadcast_read(tensor: Tensor, index: Coordinates, shape: Sequence[Size]) -> Scalar:
    """The element that broadcasting `tensor` to `shape` puts at `index`."""
    skipped = len(shape) - tensor.rank
    pairs = zip(tensor.shape, shape[skipped:], index[skipped:], strict=True)
    # Whoever found that the shapes broadcast has guarded how they compare.
    return tensor[[at if example_of(size) == example_of(goal) else 0 for size, goal, at in pairs]]


def broadcast_to(tensor: Tensor, shape: Sequence[Size]) -> Tensor:
    if has_shape(tensor, shape):
        return tensor
    check_broadcasts_to(tensor.shape, shape)
    return define(shape, tensor.dtype, lambda index: broadcast_read(tensor, index, shape))


def elementwise(function: Callable[..., Number], *tensors: Tensor, dtype: DType | None = None) -> Tensor:
    """Apply `function` to the broadcast elements. The result has the first tensor's type unless another is given."""
    shape = broadcast_shapes(*(tensor.shape for tensor in tensors))
    return define(
        shape,
        tensors[0].dtype if dtype is None else dtype,
        lambda index: function(*(broadcast_read(tensor, index, shape) for tensor in tensors)),
    )


def rounded(tensor: Tensor) -> Tensor:
    """A 16-bit tensor with the precision that it would have in memory, for functions that jump, such as Floor."""
    return elementwise(lambda value: cast(value, tensor.dtype), tensor) if is_narrow(tensor.dtype) else tensor


def widened(tensor: Tensor) -> Tensor:
    """The tensor in its compute type, so that what is derived from it is not rounded if it happens to be stored."""
    return convert(tensor, compute_type(tensor.dtype))


def convert(tensor: Tensor, dtype: DType) -> Tensor:
    return tensor if tensor.dtype == dtype else elementwise(lambda value: cast(value, dtype), tensor, dtype=dtype)


def as_single(tensor: Tensor, name: str) -> Scalar:
    """The element of a tensor that must have exactly one."""
    if tensor.size != 1:
        raise ValueError(f"{name} must have one element, not {tensor.size}")
    return tensor[[0] * tensor.rank]
