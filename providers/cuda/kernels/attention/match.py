"""Turns the product of attention weights and values into one kernel that never stores the scores."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_gpu.operators.sizes import Shape, Size
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.kernels.attention.candidates import UNFUSED, attention_candidates
from onnx_gpu.providers.cuda.kernels.attention.problem import Attention
from onnx_gpu.providers.cuda.kernels.attention.scores import Scores, find_scores, has_stored_weights, may_be_weights
from onnx_gpu.providers.cuda.kernels.candidates import build_first
from onnx_gpu.providers.cuda.kernels.gemm.problem import Gemm
from onnx_gpu.providers.cuda.sizes.division import Quotient, unravel
from onnx_gpu.providers.cuda.sizes.polynomial import Index, Polynomial, Variable, exact_quotient, plain, variables_of
from onnx_gpu.providers.cuda.values import scalars
from onnx_gpu.providers.cuda.values.element_types import DType
from onnx_gpu.providers.cuda.values.rewrite import Rewriter
from onnx_gpu.providers.cuda.values.scalars import Read, Scalar, constant
from onnx_gpu.providers.cuda.values.tensor import Coordinates, Tensor, coordinates, define, new_variables
from onnx_gpu.providers.cuda.values.tracing import expanded, known_value, replaced
from onnx_gpu.providers.cuda.values.views import broadcast_read, broadcast_to, convert, reshape, swap_last_axes

_Variables = Sequence[Variable | None]

_MAX_MOVED_FACTOR = 1e6  # beyond it, or its inverse, the product of unscaled operands might leave float32's range


class _Elements(NamedTuple):
    """One element of each operand, at the variables of the batch, the head, the query, the key and the two depths."""

    sizes: Shape
    variables: _Variables
    scores: Scores
    q: Scalar
    k: Scalar
    v: Scalar
    dtype: DType  # of all three
    scale: Scalar  # what the queries and keys were multiplied by


def as_attention(left: Tensor, right: Tensor, batch: Shape, builder: Builder, node: ir.Node) -> Tensor | None:
    """`left @ right`, if one of them holds the weights of an attention, and a fused kernel is chosen for it."""
    if may_be_weights(left) and (result := _attend(left, right, batch, builder, node)):
        return result
    if may_be_weights(right) and (result := _attend(swap_last_axes(right), swap_last_axes(left), batch, builder, node)):
        return swap_last_axes(result)
    if has_stored_weights(left) or has_stored_weights(right):
        builder.note_refusal("attention", "the softmax's result is already stored, as an output or for a reader", node)
    return None


def _attend(weights: Tensor, values: Tensor, batch: Shape, builder: Builder, node: ir.Node) -> Tensor | None:
    weights = broadcast_to(weights, (*batch, *weights.shape[-2:]))
    found = _trace(weights, values, batch[0] if batch else 1, math.prod(batch[1:]))
    if not isinstance(found, str) and len(batch) == 1 and (folded := _folded_heads(found)) > 1:
        found = _trace(weights, values, batch[0] // folded, folded)
    if isinstance(found, str):
        builder.note_refusal("attention", found, node)
        return None
    rows, heads, queries, keys, head_size, value_size = found.sizes
    row, head, query, key, depth, value_depth = found.variables

    def operand(element: Scalar, variables: _Variables, length: Size, size: Size) -> Tensor:
        shape = rows, heads, length, size
        return define(shape, found.dtype, lambda index: Rewriter(_assigned(variables, index)).scalar(element))

    def score(dot_product: Scalar, index: Coordinates) -> Scalar:
        positions, read = _assigned(found.variables[:4], index), found.scores.product
        product = Rewriter(positions).scalar(_gemm_of(read).finished(dot_product * found.scale, read.indices))
        return replaced(found.scores.logit, found.scores.product, product, positions)

    problem = Attention(
        tuple(dict.fromkeys((*_gemm_of(found.scores.product).nodes, *found.scores.nodes, node))),
        operand(found.q, (row, head, query, depth), queries, head_size),
        operand(found.k, (row, head, key, depth), keys, head_size),
        operand(found.v, (row, head, key, value_depth), keys, value_size),
        score,
        zero_rows="all_nan" if found.scores.nan_weights_are_zero else "none",
        weights=lambda: found.scores.softmax,
    )
    candidates = attention_candidates(problem, builder)
    result = build_first(candidates, problem, builder)
    return None if candidates[0] is UNFUSED else convert(reshape(result, (*batch, *result.shape[2:])), values.dtype)


def _trace(weights: Tensor, values: Tensor, rows: Size, heads: Size) -> _Elements | str:
    batch, sizes = weights.shape[:-2], (rows, heads, *weights.shape[-2:])
    variables = new_variables(sizes)
    row, head, query, key = coordinates(variables)
    at = (row, *unravel(head, batch[1:])) if len(batch) > 1 else (row * plain(heads) + head,) * len(batch)
    scores = find_scores(weights, (*at, query, key))
    if isinstance(scores, str):
        return scores
    product, (*product_at, m, n) = _gemm_of(scores.product), scores.product.indices
    depths = product.k, values.shape[-1]
    depth_variables = new_variables(depths)
    depth, value_depth = coordinates(depth_variables)
    # An export may widen the operands of just one of the two products.
    dtype = min(product.left.dtype, values.dtype, key=lambda each: each.itemsize)
    (left, left_scale), (right, right_scale) = (
        _unscaled(broadcast_read(operand, (*product_at, *index), (*product.batch, *operand.shape[-2:])), dtype)
        for operand, index in ((product.left, (m, depth)), (product.right, (depth, n)))
    )
    q, k = (right, left) if scores.has_keys_as_rows else (left, right)
    v = _source_of(broadcast_read(values, (*at, key, value_depth), (*batch, *values.shape[-2:])), dtype)
    if any(isinstance(element, Read) and element.tensor.dtype != dtype for element in (q, k, v)):
        return "its queries, keys and values differ in type"
    scale = left_scale * right_scale
    return _Elements((*sizes, *depths), (*variables, *depth_variables), scores, q, k, v, dtype, scale)


def _source_of(element: Scalar, dtype: DType) -> Scalar:
    """The element where it was made: before any rearranging, and before it was widened from `dtype`."""
    while isinstance(element, Read) and element.tensor.is_lazy:
        inner = expanded(element, [element.tensor])
        if isinstance(inner, scalars.Convert) and inner.target == dtype == element.tensor.dtype:
            inner = inner.operands[0]  # a Cast rounds its input first, as storing it for the kernel does
        if not isinstance(inner, Read) or inner.tensor.dtype not in (element.tensor.dtype, dtype):
            break
        element = inner
    return element


def _unscaled(element: Scalar, dtype: DType) -> tuple[Scalar, Scalar]:
    """A factor that is the same everywhere is moved to the scores, so that the kernel can read the operand in place."""
    element = _source_of(element, dtype)
    if isinstance(element, Read) and element.tensor.is_lazy:
        body = expanded(element, [element.tensor])
        if isinstance(body, scalars.Apply) and body.name in ("multiply", "divide"):
            first, second = body.operands
            inner, factor = (second, first) if body.name == "multiply" and not first.variables else (first, second)
            is_same_type = isinstance(inner, Read) and inner.tensor.dtype == element.tensor.dtype
            if is_same_type and not factor.variables and _is_moderate(factor):
                inner, scale = _unscaled(inner, dtype)
                return inner, scalars.apply(body.name, scale, factor)
    return element, constant(1, element.dtype)


def _is_moderate(factor: Scalar) -> bool:
    known = known_value(factor)
    return known is None or bool(1 / _MAX_MOVED_FACTOR <= abs(known) <= _MAX_MOVED_FACTOR)


def _folded_heads(found: _Elements) -> int:
    """Older exports reshape the heads into the batch. The queries' source still tells them apart."""
    row, rows = found.variables[0], plain(found.sizes[0])
    for index in found.q.indices:
        for atom in index.atoms if isinstance(index, Polynomial) else ():
            is_of_rows = isinstance(atom, Quotient) and variables_of(atom.dividend) == {row}
            if is_of_rows and isinstance(count := atom.divisor, int) and exact_quotient(rows, count) is not None:  # type: ignore[attr-defined]
                return count
    return 1


def _gemm_of(element: Read) -> Gemm:
    assert isinstance(element.tensor.call, Gemm)
    return element.tensor.call


def _assigned(variables: _Variables, index: Sequence[Index]) -> Mapping[Variable, Index]:
    return {variable: at for variable, at in zip(variables, index, strict=True) if variable is not None}
