"""Horizontal (QKV) fusion: the weights of several GEMMs side by side, each padded to whole 16-byte accesses."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from onnx_gpu.device.arena import align
from onnx_gpu.providers.cuda.choices import LIBRARY_EPILOGUE
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.kernels.gemm.packed_weights import PackedWeights
from onnx_gpu.providers.cuda.kernels.gemm.problem import Gemm
from onnx_gpu.providers.cuda.libraries.calls import GemmCall
from onnx_gpu.providers.cuda.sizes.polynomial import plain
from onnx_gpu.providers.cuda.target import VECTOR_BYTES
from onnx_gpu.providers.cuda.values.memory import Buffer, View, dense_strides
from onnx_gpu.providers.cuda.values.recipes import Derived, Given, Recipe
from onnx_gpu.providers.cuda.values.tensor import Tensor, in_buffer
from onnx_gpu.providers.cuda.values.weights import derived_weight

# All results of a joined product are alive at once, so not every layer's keys and values of one encoder should be.
_MAX_JOINED = 4
_MIN_PADDED_WIDTH = 64


class _Columns(NamedTuple):
    """A weight matrix of [k, n], stored or else `packed`, and perhaps a bias."""

    weights: Tensor
    bias: Buffer | None
    packed: PackedWeights | None = None

    @property
    def view(self) -> View:
        assert self.weights.view is not None
        return self.weights.view

    @property
    def width(self) -> int:
        return int(self.weights.shape[1])


def make_together(result: Tensor, build: Callable[[Gemm], View], builder: Builder) -> bool:
    """Make a lazy GEMM as one with its siblings, or padded, if that gains anything. Each result is a slice."""
    own = _columns_of(result, builder)
    if own is None or not ((siblings := _siblings_of(result, builder)) or _wants_padding(own, builder)):
        return False
    # In the model's order, whichever was needed first, so that every plan shares one upload.
    members = {result: own} | siblings
    order = [tensor for tensor in builder.pending_results(_gemm_of(result).left) if tensor in members]
    order += [tensor for tensor in members if tensor not in order]
    columns, first = [members[tensor] for tensor in order], _gemm_of(order[0])
    packed = PackedWeights.joined([each.packed for each in columns if each.packed]) if own.packed else None
    weights = packed.as_floats(own.weights.shape[0], first.dtype) if packed else _join_weights(columns)
    bias = _join_biases(columns)
    joined = Gemm(
        first.left,
        weights,
        first.left.shape[:-2],
        first.k,
        packed=packed,
        weights=None if packed else weights,
        nodes=tuple(node for tensor in order for node in _gemm_of(tensor).nodes),
        shape=(*first.left.shape[:-1], weights.shape[1]),
        epilogue=dataclasses.replace(first.epilogue, bias=in_buffer(bias, weights.shape[1:]) if bias else None),
    )
    buffer, offset = build(joined).buffer, 0
    for tensor, part in zip(order, columns, strict=True):
        *row_strides, _ = dense_strides((*tensor.shape[:-1], weights.shape[1]))
        tensor.view = View(buffer, (*row_strides, int(part.width > 1)), offset)
        offset += _padded_width(part)
    return True


def _columns_of(result: Tensor, builder: Builder) -> _Columns | None:
    """What a product would bring to a joined one."""
    gemm = _gemm_of(result)
    if not all(builder.choices.allows(gemm.nodes[0], name) for name in (GemmCall.name, LIBRARY_EPILOGUE)):
        return None
    has_columns_last = not gemm.has_channels and result.rank > 0 and plain(result.shape[-1]) == gemm.n
    if not (gemm.weights or gemm.packed) or gemm.epilogue.addend or not has_columns_last:
        return None
    operands = filter(None, (gemm.weights, gemm.epilogue.bias))
    if not all(each.view and each.view.buffer.is_shared for each in operands):
        return None
    return _Columns(gemm.weights or gemm.right, gemm.epilogue_buffers(builder)[1], gemm.packed)


def _siblings_of(result: Tensor, builder: Builder) -> dict[Tensor, _Columns]:
    """Other products of the same left operand, such as an attention's keys and values beside its queries."""
    own = _gemm_of(result)
    siblings: dict[Tensor, _Columns] = {}
    for tensor in builder.pending_results(own.left):
        if tensor is result:
            continue
        other = _gemm_of(tensor)
        if (other.epilogue.alpha, other.epilogue.activation) != (own.epilogue.alpha, own.epilogue.activation):
            reason = "they differ in scale or activation"
        elif not (columns := _columns_of(tensor, builder)):
            reason = "one of them is not a plain product with constant weights"
        elif (other.packed and other.packed.format) != (own.packed and own.packed.format):
            reason = "their weights are quantised differently"
        elif len(siblings) + 1 >= _MAX_JOINED:
            reason = f"at most {_MAX_JOINED} are joined, since all their results are alive at once"
        else:
            siblings[tensor] = columns
            continue
        builder.note_refusal("joined_products", reason, own.nodes[0], other.nodes[0])
    return siblings


def _gemm_of(tensor: Tensor) -> Gemm:
    assert isinstance(tensor.call, Gemm)
    return tensor.call


def _wants_padding(columns: _Columns, builder: Builder) -> bool:
    """Tensor cores run at full speed only on rows that start at multiples of 16 bytes."""
    if columns.packed:
        return False
    uses_tensor_cores = builder.target.uses_tensor_cores(columns.weights.dtype)
    source = columns.view.buffer.recipe
    is_tied = isinstance(source, Given) and source.is_tied  # an embedding table would be held twice
    return uses_tensor_cores and not is_tied and _MIN_PADDED_WIDTH <= columns.width < _padded_width(columns)


def _padded_width(columns: _Columns) -> int:
    return columns.width if columns.packed else align(columns.width, VECTOR_BYTES // columns.weights.dtype.itemsize)


def _join_weights(parts: Sequence[_Columns]) -> Tensor:
    """In the first part's layout, so that joining them transposes nothing."""
    depth, dtype = int(parts[0].weights.shape[0]), parts[0].weights.dtype
    shape = depth, sum(map(_padded_width, parts))
    order = (1, 0) if parts[0].view.strides[0] == 1 else (0, 1)

    pieces: list[Recipe] = []
    for part in parts:
        pieces.append(part.view.recipe(part.weights.shape, order))
        padding = depth, _padded_width(part) - part.width
        pieces.append(Derived("full", (), (tuple(padding[axis] for axis in order), 0, dtype)))
    return derived_weight(shape, dtype, Derived("concat", tuple(pieces), (order.index(1),)), order)


def _join_biases(parts: Sequence[_Columns]) -> Buffer | None:
    if not any(part.bias for part in parts):
        return None
    dtype = parts[0].weights.dtype
    pieces: list[Recipe] = []
    for part in parts:
        pieces += [View(part.bias, (1,)).recipe([part.width])] if part.bias else []
        pieces.append(Derived("full", (), ((_padded_width(part) - (part.width if part.bias else 0),), 0, dtype)))
    return Buffer("weight", dtype, sum(map(_padded_width, parts)), recipe=Derived("concat", tuple(pieces), (0,)))
