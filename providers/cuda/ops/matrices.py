"""Matrix products: through cuBLASLt where it has the type, and otherwise by `gemm.cuh`."""

import dataclasses
import math

import onnx_ir as ir

from onnx_gpu.device.device import AMPERE
from onnx_gpu.operators.shapes import broadcast_shapes, check_broadcasts_to, same_size
from onnx_gpu.operators.sizes import Shape, Size, ceil_div
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.fusion.epilogues import is_bias
from onnx_gpu.providers.cuda.fusion.kernels import Elements, Pointer
from onnx_gpu.providers.cuda.ops.pending_products import Product, pending_product
from onnx_gpu.providers.cuda.ops.spelt_attention import as_attention
from onnx_gpu.providers.cuda.planning.library_steps import LibraryUse
from onnx_gpu.providers.cuda.registry import operators
from onnx_gpu.providers.cuda.sizes.polynomial import plain
from onnx_gpu.providers.cuda.values.element_types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType, is_float
from onnx_gpu.providers.cuda.values.scalars import Scalar, cast
from onnx_gpu.providers.cuda.values.tensor import Tensor, define
from onnx_gpu.providers.cuda.values.views import broadcast_to, convert, elementwise, reshape, swap_last_axes, widened

_TILE_SIDE = 16  # threads


def libraries_have(dtype: DType, builder: Builder) -> bool:
    if dtype == BFLOAT16:
        return builder.architecture >= AMPERE
    return dtype in (FLOAT16, FLOAT32, FLOAT64)


def as_matrices(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Shape, Size, Shape]:
    """A product's operands with at least two axes, its batch axes, the size that it sums over, and its shape."""
    if a.rank == 0 or b.rank == 0:
        raise ValueError("both inputs must have a rank of at least 1")
    left, right = a if a.rank > 1 else reshape(a, (1, *a.shape)), b if b.rank > 1 else reshape(b, (*b.shape, 1))
    k = same_size(left.shape[-1], right.shape[-2], "the inner sizes")
    batch, m, n = broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1]
    shape = (*batch, *[m] * (a.rank > 1), *[n] * (b.rank > 1))
    return left, right, batch, k, shape


@operators.register("MatMul")
def matmul(a: Tensor, b: Tensor, *, builder: Builder, node: ir.Node) -> Tensor:
    """The product as numpy defines it. Unless our own kernel must compute it, its `call` is a `Product`."""
    left, right, batch, k, shape = as_matrices(a, b)
    m, n = left.shape[-2], right.shape[-1]
    if left.is_empty or right.is_empty:
        return define(shape, a.dtype, lambda _: 0)
    if plain(k) == 1:
        return reshape(elementwise(Scalar.__mul__, left, right), shape)
    if libraries_have(a.dtype, builder) and builder.library_use(node) != LibraryUse.NONE:
        if attention := as_attention(left, right, batch, builder, node):
            return reshape(attention, shape)
        return pending_product(Product((node,), left, right, batch, k), shape, builder)
    for operand in (a, b):
        builder.materialize(operand)  # the kernel reads each element once for every tile
    batches = math.prod(batch)
    left = reshape(broadcast_to(left, (*batch, m, k)), (batches, m, k))
    right = reshape(broadcast_to(right, (*batch, k, n)), (batches, k, n))
    return elementwise(lambda value: value, reshape(own_product(left, right, builder), shape), dtype=a.dtype)


def own_product(a: Tensor, b: Tensor, builder: Builder) -> Tensor:
    """[batches, m, k] times [batches, k, n], in the compute type. The operands' formulas are fused into the kernel."""
    (batches, m, k), n = a.shape, b.shape[2]
    result = builder.empty((batches, m, n), widened(a).dtype)
    span = 1 if any(isinstance(size, int) and size <= _TILE_SIDE for size in (m, n)) else 4
    builder.launch(
        "gemm.cuh",
        f"tiled_gemm<{_TILE_SIDE}, {span}>",
        [Pointer(result, read=False, written=True), Elements(a), Elements(b), batches, m, n, k],
        blocks=batches * ceil_div(m, _TILE_SIDE * span) * ceil_div(n, _TILE_SIDE * span),
        threads=_TILE_SIDE**2,
    )
    return result


@operators.register("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
    version: int,
    builder: Builder,
    node: ir.Node,
) -> Tensor:
    if b.rank != 2 or (a.rank != 2 and version < 29):
        raise ValueError("A and B must have rank 2" if version < 29 else "B must have rank 2")
    a, b = swap_last_axes(a) if transA and a.rank > 1 else a, swap_last_axes(b) if transB else b
    product = matmul(a, b, builder=builder, node=node)
    if c is not None:
        check_broadcasts_to(c.shape, product.shape)
    addend = None if beta == 0 else c
    if not isinstance(product.call, Product):
        return _scaled_sum(product, alpha, addend, beta)
    call = dataclasses.replace(product.call, alpha=alpha)
    if addend is not None:
        may_fuse = builder.library_use(node) == LibraryUse.FUSED and a.dtype != FLOAT64
        if beta == 1 and may_fuse and is_bias(addend, product, call, builder):
            call = dataclasses.replace(call, bias=builder.library_buffer(reshape(addend, [addend.size])))
        else:
            call = dataclasses.replace(call, beta=beta, c=builder.library_buffer(broadcast_to(addend, product.shape)))
    product.call = call
    return product


def _scaled_sum(product: Tensor, alpha: float, addend: Tensor | None, beta: float) -> Tensor:
    terms = [product] if addend is None else [product, addend]
    is_exact = is_float(product.dtype) or all(factor.is_integer() for factor in (alpha, beta)[: len(terms)])

    def element(*values: Scalar) -> Scalar:
        pairs = zip(values, (alpha, beta), strict=False)
        first, *rest = (value * (factor if value.dtype.kind == "f" else int(factor)) for value, factor in pairs)
        return cast(sum(rest, first), widened(product).dtype)

    return elementwise(element, *(term if is_exact else convert(term, FLOAT64) for term in terms), dtype=product.dtype)
