"""Reductions, and running sums and products."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_gpu.operators import shapes
from onnx_gpu.operators.inputs import listed_or_none, only_element
from onnx_gpu.providers.cpu.arrays import Array, along, widened
from onnx_gpu.providers.cpu.conversion import convert
from onnx_gpu.providers.cpu.ops.binary import divide
from onnx_gpu.providers.cpu.registry import Kernel, fresh, operators, specializes, widens

_Axes = tuple[int, ...]
_Reduction = Callable[[Array, _Axes], Array]  # the result keeps the reduced axes

# numpy restarts its reduction for every row, which costs more than a short row does. Longer sums stay with numpy,
# whose pairwise order keeps them accurate.
_LONGEST_ROW_FOR_BLAS = 1024
_LONGEST_ROW_TO_TRANSPOSE = 48
_ONES = np.ones(_LONGEST_ROW_FOR_BLAS, np.float32)


def lowest_value(dtype: np.dtype[Any]) -> Any:
    return False if dtype.kind == "b" else np.iinfo(dtype).min if dtype.kind in "iu" else -np.inf


def _highest_value(dtype: np.dtype[Any]) -> Any:
    return True if dtype.kind == "b" else np.iinfo(dtype).max if dtype.kind in "iu" else np.inf


def _reduction(op_type: str) -> Callable[[_Reduction], _Reduction]:
    def register(reduce: _Reduction) -> _Reduction:
        @operators.register(op_type, host=["axes"])
        @widens
        @specializes
        @fresh
        def operator(x: Array, axes: Array | None = None, *, keepdims: int, noop_with_empty_axes: int = 0) -> Kernel:
            reduced = shapes.reduced_axes(listed_or_none(axes), x.ndim, noop_with_empty_axes)

            def kernel(x: Array, *_: Array) -> Array:
                result = convert(np.asarray(reduce(x, reduced)), x.dtype)
                return result if keepdims else result.squeeze(reduced)

            return kernel

        return reduce

    return register


def _is_over_short_rows(x: Array, axes: _Axes, longest: int) -> bool:
    return axes == (x.ndim - 1,) and x.dtype == np.float32 and 0 < x.shape[-1] <= longest and x.flags.c_contiguous


@_reduction("ReduceSum")
def sum_over(x: Array, axes: _Axes) -> Array:
    """Integers are summed in 64 bits."""
    if _is_over_short_rows(x, axes, _LONGEST_ROW_FOR_BLAS):
        length = x.shape[-1]
        return np.asarray(x.reshape(-1, length) @ _ONES[:length]).reshape(*x.shape[:-1], 1)
    return np.asarray(np.add.reduce(x, axes, keepdims=True))


@_reduction("ReduceMean")
def mean_over(x: Array, axes: _Axes) -> Array:
    total = sum_over(x, axes)
    return divide(total, np.array(math.prod(x.shape[axis] for axis in axes), total.dtype))


@_reduction("ReduceMax")
def max_over(x: Array, axes: _Axes) -> Array:
    if _is_over_short_rows(x, axes, _LONGEST_ROW_TO_TRANSPOSE):
        columns = np.ascontiguousarray(x.reshape(-1, x.shape[-1]).T)
        return np.asarray(np.maximum.reduce(columns, 0)).reshape(*x.shape[:-1], 1)
    return np.asarray(np.maximum.reduce(x, axes, keepdims=True, initial=lowest_value(x.dtype)))


@_reduction("ReduceMin")
def _min_over(x: Array, axes: _Axes) -> Array:
    return np.asarray(np.minimum.reduce(x, axes, keepdims=True, initial=_highest_value(x.dtype)))


@_reduction("ReduceProd")
def _product_over(x: Array, axes: _Axes) -> Array:
    return np.asarray(np.multiply.reduce(x, axes, keepdims=True))


@_reduction("ReduceSumSquare")
def _sum_of_squares(x: Array, axes: _Axes) -> Array:
    return sum_over(x * x, axes)


@_reduction("ReduceL1")
def l1_norm(x: Array, axes: _Axes) -> Array:
    return sum_over(np.abs(x), axes)


@_reduction("ReduceL2")
def l2_norm(x: Array, axes: _Axes) -> Array:
    return np.asarray(np.sqrt(_sum_of_squares(_as_float(x), axes)))


@_reduction("ReduceLogSum")
def _log_sum(x: Array, axes: _Axes) -> Array:
    return np.asarray(np.log(sum_over(_as_float(x), axes)))


@_reduction("ReduceLogSumExp")
def _log_sum_exp(x: Array, axes: _Axes) -> Array:
    x = _as_float(x)
    peak = max_over(x, axes)
    peak = np.where(np.isfinite(peak), peak, 0)
    return np.asarray(np.log(sum_over(np.exp(x - peak), axes)) + peak)


def _as_float(x: Array) -> Array:
    return x if x.dtype.kind == "f" else x.astype(np.float64)


@operators.register("ArgMax")
@operators.register("ArgMin")
def position_of_extreme(x: Array, *, axis: int, keepdims: int, select_last_index: int = 0, node: ir.Node) -> Array:
    if x.ndim == 0:
        return np.zeros((), np.int64)
    find: Callable[..., Array] = np.argmax if node.op_type == "ArgMax" else np.argmin
    axis = shapes.normalize_axis(axis, x.ndim)
    if x.shape[axis] == 0:
        raise ValueError(f"axis {axis} has no element to choose")
    if select_last_index:
        return np.asarray(x.shape[axis] - 1 - find(np.flip(widened(x), axis), axis, keepdims=bool(keepdims)))
    return find(widened(x), axis, keepdims=bool(keepdims))


@operators.register("CumSum")
@widens
def cumulative_sum(x: Array, axis: Array, *, exclusive: int, reverse: int) -> Array:
    return _accumulated(np.add, x, only_element(axis, "axis"), exclusive, reverse)


@operators.register("CumProd")
@widens
def cumulative_product(x: Array, axis: Array, *, exclusive: int, reverse: int) -> Array:
    return _accumulated(np.multiply, x, only_element(axis, "axis"), exclusive, reverse)


@operators.register("LogCumSumExp")
@widens
def log_cumulative_sum_exp(x: Array, *, axis: int) -> Array:
    # In float64, since each step rounds a logarithm that is large beside what the step adds to it.
    return _accumulated(np.logaddexp, x.astype(np.float64), axis, exclusive=0, reverse=0)


def _accumulated(combine: np.ufunc, x: Array, axis: int, exclusive: int, reverse: int) -> Array:
    axis = shapes.normalize_axis(axis, x.ndim)
    result = np.empty(x.shape, x.dtype)
    source, target = (np.flip(x, axis), np.flip(result, axis)) if reverse else (x, result)
    if exclusive:
        target[along(axis, slice(1))] = combine.identity
        source, target = source[along(axis, slice(-1))], target[along(axis, slice(1, None))]
    combine.accumulate(source, axis, x.dtype, target)
    return result
