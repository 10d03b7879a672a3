"""Matrix products and determinants."""

from typing import Any

import numpy as np

from onnx_gpu.operators import shapes
from onnx_gpu.operators.einsum import parse_einsum
from onnx_gpu.providers.cpu.arrays import Array
from onnx_gpu.providers.cpu.conversion import convert
from onnx_gpu.providers.cpu.registry import Kernel, fresh, operators, specializes, widens


@operators.register("MatMul")
@widens
@specializes
@fresh
def matmul(a: Array, b: Array) -> Kernel:
    if a.ndim == 0 or b.ndim == 0:
        raise ValueError("both inputs must have a rank of at least 1")
    shapes.same_size(a.shape[-1], b.shape[-min(b.ndim, 2)], "the inner sizes")
    if b.ndim != 2:
        shapes.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        return lambda a, b: np.matmul(_for_blas(a), _for_blas(b))
    # One large product, not one for each batch.
    flat, shape = shapes.flattened(a.shape, -1), (*a.shape[:-1], b.shape[1])
    return lambda a, b: np.matmul(_for_blas(a.reshape(flat)), _for_blas(b)).reshape(shape)


def _for_blas(x: Array) -> Array:
    """Unless a matrix's rows or columns are contiguous, numpy may use a plain loop that is many times slower."""
    return x if x.itemsize in x.strides[-2:] and min(x.strides[-2:]) > 0 else np.ascontiguousarray(x)


@operators.register("Gemm")
@widens
@specializes
@fresh
def gemm(a: Array, b: Array, c: Array | None = None, *, how: shapes.GemmAttributes, version: int) -> Kernel:
    is_row = how.is_one_row(a.ndim, version)
    turns_a, turns_b = how.transposes(a.ndim + is_row, b.ndim, version)

    def oriented(a: Array, b: Array) -> tuple[Array, Array]:
        a = a[None] if is_row else a
        return a.mT if turns_a else a, b.T if turns_b else b

    left, right = oriented(a, b)
    multiply = matmul(left, right)
    if c is not None:
        shapes.check_broadcasts_to(c.shape, (*left.shape[:-1], right.shape[1]))

    def kernel(a: Array, b: Array, c: Array | None = None) -> Array:
        result = _scaled(multiply(*oriented(a, b)), how.alpha)
        if c is not None and how.beta != 0:
            result = result + _scaled(c, how.beta)
        return convert(result, a.dtype)

    return kernel


def _scaled(x: Array, factor: float) -> Array:
    """Integers stay exact if the factor is whole."""
    if factor == 1:
        return x
    is_whole = x.dtype.kind in "iu" and factor.is_integer()
    return x * np.array(int(factor)).astype(x.dtype) if is_whole else x * factor


@operators.register("Einsum")
@widens
def einsum(*inputs: Array, equation: str) -> Array:
    terms = parse_einsum(equation, [each.shape for each in inputs])
    operands: list[Any] = [item for pair in zip(inputs, map(list, terms.inputs), strict=True) for item in pair]
    is_product = len(inputs) > 1 and inputs[0].dtype.kind == "f" and all(each.size for each in inputs)
    return np.asarray(np.einsum(*operands, list(terms.output), optimize=is_product))


@operators.register("Det")
@widens
def determinant(x: Array) -> Array:
    shapes.square_side(x.shape)
    return np.asarray(np.linalg.det(x))
