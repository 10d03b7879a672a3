"""A GEMM that has not been made yet, so it may still gain an epilogue, join others, or become attention."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

import onnx_ir as ir

from onnx_gpu.operators.sizes import Shape, Size
from onnx_gpu.providers.cuda.choices import LIBRARY_EPILOGUE
from onnx_gpu.providers.cuda.fusion.builder import Builder, UndecidedCall
from onnx_gpu.providers.cuda.kernels.gemm.gemv import gemv, suits_gemv
from onnx_gpu.providers.cuda.kernels.gemm.horizontal_fusion import Columns, join_biases, join_weights, padded_width
from onnx_gpu.providers.cuda.kernels.gemm.operands import library_matrices, stored_operand
from onnx_gpu.providers.cuda.libraries.calls import GemmCall
from onnx_gpu.providers.cuda.libraries.problems import Activation
from onnx_gpu.providers.cuda.sizes.polynomial import Index, multiply_all, plain
from onnx_gpu.providers.cuda.values.element_types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType
from onnx_gpu.providers.cuda.values.memory import Buffer, View, dense_strides
from onnx_gpu.providers.cuda.values.recipes import Given
from onnx_gpu.providers.cuda.values.tensor import Tensor, in_buffer, in_view, lazy_sources
from onnx_gpu.providers.cuda.values.views import reshape

# All results of a joined product are alive at once, so not every layer's keys and values of one encoder should be.
_MAX_JOINED = 4
_MIN_PADDED_WIDTH = 64


@dataclass(frozen=True, eq=False)
class Gemm(UndecidedCall):
    """`activation(alpha * left @ right + beta * c + bias)`, with operands of [*batch, m, k] and [*batch, k, n]."""

    nodes: tuple[ir.Node, ...]  # the product first, then those fused after it
    left: Tensor
    right: Tensor
    batch: Shape
    k: Size
    alpha: float = 1.0
    beta: float = 0.0
    c: Buffer | None = None
    bias: Buffer | None = None
    activation: Activation | None = None

    @property
    def n(self) -> Index:
        return plain(self.right.shape[-1])

    @property
    def has_epilogue(self) -> bool:
        return bool(self.bias or self.activation)

    @property
    def is_tall(self) -> bool:
        """Whether one right matrix serves every batch, so that the batches are only more rows."""
        return all(plain(size) == 1 for size in self.right.shape[:-2])

    def make(self, result: Tensor, builder: Builder) -> None:
        columns = _columns_of(result, builder)
        siblings = _siblings_of(result, builder) if columns else {}
        if columns and (siblings or _wants_padding(columns, builder)):
            _make_together({result: columns} | siblings, builder)
        else:
            result.view = View(self._into_new_buffer(builder), dense_strides(result.shape))

    def _into_new_buffer(self, builder: Builder) -> Buffer:
        """The result, row-major."""
        left, right, batch, m = self.left, self.right, self.batch, self.left.shape[-2]
        if self.is_tall:
            batch, m = (), math.prod(left.shape[:-1])
            if (product := self._as_gemv(m, builder)) is not None:
                return builder.store(product).buffer
            a = library_matrices(left, left.shape, 0, builder)
            b = library_matrices(right, right.shape, right.rank - 2, builder)
        else:
            a = library_matrices(left, (*batch, m, self.k), len(batch), builder)
            b = library_matrices(right, (*batch, self.k, right.shape[-1]), len(batch), builder)
        batches, rows = multiply_all(batch), plain(m)
        out = Buffer("activation", left.dtype, multiply_all((batches, rows, self.n)))
        call = GemmCall(
            self.nodes, batches, rows, self.n, plain(self.k), a, b, builder.target.allow_tf32, self.alpha, self.beta
        )
        builder.steps.append(dataclasses.replace(call, c=self.c, bias=self.bias, activation=self.activation, out=out))
        return out

    def _as_gemv(self, rows: Size, builder: Builder) -> Tensor | None:
        weights = _weight_matrix(self.right, builder)
        if weights is None or self.alpha != 1 or self.c or self.activation:
            return None
        if not suits_gemv(rows, weights, builder):
            return None
        bias = in_buffer(self.bias, weights.shape[1:]) if self.bias else None
        x = reshape(self.left, (rows, self.left.shape[-1]))
        return gemv(x, weights, bias, builder=builder, nodes=self.nodes)


def lazy_gemm(product: Gemm, shape: Shape, builder: Builder) -> Tensor:
    """Whatever the operands wait for is made now, or making the last of a long chain would recurse through it all."""
    weights = _weight_matrix(product.right, builder)
    if weights and suits_gemv(math.prod(product.left.shape[:-1]), weights, builder):
        for source in lazy_sources(product.left):  # that kernel may compute the operand itself
            builder.store(source)
    elif weights:
        stored_operand(product.left, product.left.rank, builder)
    else:
        for source in lazy_sources(product.left) + lazy_sources(product.right):
            if isinstance(source.call, Gemm) and not _weight_matrix(source.call.right, builder):
                builder.store(source)
    result = Tensor(shape, product.left.dtype)
    result.call = product
    return result


def _weight_matrix(right: Tensor, builder: Builder) -> Tensor | None:
    """`right` as a stored matrix, if it is one that never changes."""
    sources = lazy_sources(right)
    if not all(source.view and source.view.buffer.kind == "weight" for source in sources):
        return None
    view, shape = builder.view_of(right), right.shape[-2:]
    if view is None or not all(isinstance(size, int) for size in (view.offset, *view.strides, *right.shape)):
        return None
    is_one_matrix = view.buffer.kind == "weight" and math.prod(right.shape) == math.prod(shape)
    return in_view(View(view.buffer, view.strides[-2:], view.offset), shape) if is_one_matrix else None


def _columns_of(result: Tensor, builder: Builder) -> Columns | None:
    """What a product would bring to a joined one."""
    product = result.call
    if not isinstance(product, Gemm) or product.c or not builder.choices.allows(product.nodes[0], LIBRARY_EPILOGUE):
        return None
    weights = _weight_matrix(product.right, builder)
    if weights is None or result.rank == 0 or plain(result.shape[-1]) != product.n:
        return None
    columns = Columns(weights, product.bias)
    return columns if columns.is_shared_by_plans else None


def _siblings_of(result: Tensor, builder: Builder) -> dict[Tensor, Columns]:
    """Other products of the same left operand, such as an attention's keys and values beside its queries."""
    own = _gemm_of(result)
    siblings: dict[Tensor, Columns] = {}
    for tensor in builder.pending_results(own.left):
        other = tensor.call
        if tensor is result or not isinstance(other, Gemm) or other.left is not own.left:
            continue
        if (other.alpha, other.activation) != (own.alpha, own.activation):
            reason = "they differ in scale or activation"
        elif not (columns := _columns_of(tensor, builder)):
            reason = "one of them is not a plain product with constant weights"
        elif len(siblings) + 1 >= _MAX_JOINED:
            reason = f"at most {_MAX_JOINED} are joined, since all their results are alive at once"
        else:
            siblings[tensor] = columns
            continue
        builder.note_refusal("joined_products", reason, own.nodes[0], other.nodes[0])
    return siblings


def _wants_padding(columns: Columns, builder: Builder) -> bool:
    """Tensor cores run at full speed only on rows that start at multiples of 16 bytes."""
    dtype = columns.weights.dtype
    uses_tensor_cores = builder.target.uses_tensor_cores(dtype)
    source = columns.view.buffer.recipe
    is_tied = isinstance(source, Given) and source.is_tied  # an embedding table would be held twice
    return uses_tensor_cores and not is_tied and _MIN_PADDED_WIDTH <= columns.width < padded_width(columns)


def _make_together(members: dict[Tensor, Columns], builder: Builder) -> None:
    """One product with the weights side by side. Each result is a slice of its columns."""
    # In the model's order, whichever was needed first, so that every plan shares one upload.
    pending = builder.pending_results(_gemm_of(next(iter(members))).left)
    order = [tensor for tensor in pending if tensor in members]
    order += [tensor for tensor in members if tensor not in order]
    columns, first = [members[tensor] for tensor in order], _gemm_of(order[0])
    weights = join_weights(columns)
    nodes = tuple(node for tensor in order for node in _gemm_of(tensor).nodes)
    joined = Gemm(
        nodes, first.left, weights, (), first.k, first.alpha, bias=join_biases(columns), activation=first.activation
    )
    buffer, offset = joined._into_new_buffer(builder), 0
    for tensor, own in zip(order, columns, strict=True):
        *row_strides, _ = dense_strides((*tensor.shape[:-1], weights.shape[1]))
        tensor.view = View(buffer, (*row_strides, int(own.width > 1)), offset)
        offset += padded_width(own)


def _gemm_of(tensor: Tensor) -> Gemm:
    assert isinstance(tensor.call, Gemm)
    return tensor.call


def libraries_have(dtype: DType, builder: Builder) -> bool:
    if dtype == BFLOAT16:
        return builder.target.has_bfloat16
    return dtype in (FLOAT16, FLOAT32, FLOAT64)
