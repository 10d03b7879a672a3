"""Products of 8-bit codes with constant ones, on tensor cores by cuBLASLt.

The library multiplies only signed codes, and knows no zero points. So unsigned codes and their zero points are both
lowered by 128, which leaves their differences alone, and the kernel that reads the product corrects it:

    sum (a - p)(b - q)  =  sum ab  -  q sum a  -  p (sum b - kq)

The sums of b are weights. Those of a come from the library too, by a column of ones after the last of b.
"""

import onnx_ir as ir

from onnx_gpu.operators.sizes import ceil_div
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.libraries.calls import GemmCall, Matrices
from onnx_gpu.providers.cuda.libraries.cublaslt_descriptors import INT8
from onnx_gpu.providers.cuda.sizes.polynomial import multiply_all
from onnx_gpu.providers.cuda.values.element_types import INT32, UINT8, DType
from onnx_gpu.providers.cuda.values.recipes import Derived
from onnx_gpu.providers.cuda.values.scalars import Read, Scalar, cast
from onnx_gpu.providers.cuda.values.tensor import Coordinates, Tensor, define
from onnx_gpu.providers.cuda.values.views import broadcast_read, elementwise
from onnx_gpu.providers.cuda.values.weights import derived_weight

_UNSIGNED_OFFSET = 128
_K_MULTIPLE = 4  # which the library demands
_N_MULTIPLE = 16  # which its fastest kernels do

# Tensor cores may saturate where ONNX wraps. Below this, no sum of signed products leaves int32.
_K_LIMIT = 1 << 17


class _SignedCodes(Tensor):
    """Unsigned codes less 128, in memory. No formula reads it but the one that gives those codes back."""


def library_int8_gemm(
    a: Tensor, b: Tensor, row_zeros: Tensor, column_zeros: Tensor, builder: Builder, node: ir.Node
) -> Tensor | None:
    """[..., m, k] times [k, n], less zero points that broadcast to the result; or None if the library will not do."""
    weights = builder.view_of(b)
    if weights is None or weights.buffer.kind != "weight" or not builder.choices.allows(node, GemmCall.name):
        return None
    k, n = map(int, b.shape)
    if k % _K_MULTIPLE or k >= _K_LIMIT:
        return None
    needs_row_sums = not _is_centered(column_zeros)
    width = int(ceil_div(n + needs_row_sums, _N_MULTIPLE)) * _N_MULTIPLE
    columns = weights.pinned(builder.guards).recipe((k, n), (1, 0))
    if b.dtype == UINT8:
        columns = Derived("less_128", (columns,))
    ones = Derived("full", (), ((width - n, k), 1, INT8))
    right = derived_weight((width, k), INT8, Derived("concat", (columns, ones), (0,)))
    column_sums = derived_weight((n,), INT32, Derived("row_sums", (columns,)))
    product = Tensor((*a.shape[:-1], width), INT32)
    product.call = GemmCall(
        (node,),
        batch=1,
        m=multiply_all(a.shape[:-1]),
        n=width,
        k=k,
        a=Matrices(builder.library_buffer(_signed(a, builder)), 0, k, False, 0),
        b=Matrices(builder.library_buffer(right), 0, k, True, 0),
        allow_tf32=False,
    )
    shape = (*a.shape[:-1], n)

    def element(index: Coordinates) -> Scalar:
        total, column_sum = product[index], column_sums[index[-1:]]
        if needs_row_sums:
            column_zero = _lowered(broadcast_read(column_zeros, index, shape), b.dtype)
            total, column_sum = total - column_zero * product[(*index[:-1], n)], column_sum - column_zero * k
        if _is_centered(row_zeros):
            return total
        return total - _lowered(broadcast_read(row_zeros, index, shape), a.dtype) * column_sum

    return define(shape, INT32, element)


def _is_centered(zero_points: Tensor) -> bool:
    """Whether they are known to be 0 once they are lowered."""
    center = _UNSIGNED_OFFSET if zero_points.dtype == UINT8 else 0
    while zero_points.is_lazy and zero_points.formula and isinstance(zero_points.formula.body, Read):
        zero_points = zero_points.formula.body.tensor
    recipe = zero_points.view.buffer.recipe if zero_points.view else None
    return recipe is not None and bool((recipe.make() == center).all())


def _lowered(code: Scalar, dtype: DType) -> Scalar:
    return cast(code, INT32) - _UNSIGNED_OFFSET if dtype == UINT8 else cast(code, INT32)


def _signed(codes: Tensor, builder: Builder) -> Tensor:
    """The kernel that would store the codes stores them signed instead, once for all their readers."""
    if codes.dtype == INT8:
        return codes
    if codes.formula and codes.formula.sources and isinstance(found := codes.formula.sources[0], _SignedCodes):
        return found
    codes.prefers_memory = False
    signed = _SignedCodes(codes.shape, INT8)
    lowered = elementwise(lambda code: cast(code ^ _UNSIGNED_OFFSET, INT8), codes, dtype=INT8)
    signed.view = builder.store(lowered, range(codes.rank))
    codes.define(lambda index: cast(signed[index], UINT8) ^ _UNSIGNED_OFFSET)
    return signed
