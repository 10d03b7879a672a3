"""Softmax, LogSoftmax and Hardmax."""

from collections.abc import Callable

import numpy as np

from onnx_gpu.operators import shapes
from onnx_gpu.providers.cpu.arrays import Array, widened
from onnx_gpu.providers.cpu.ops.reductions import max_over, sum_over
from onnx_gpu.providers.cpu.registry import fresh, operators, widens


def softmax(x: Array, axis: int) -> Array:
    result: Array = x - max_over(x, (axis,))
    np.exp(result, out=result)
    result /= sum_over(result, (axis,))
    return result


def log_softmax(x: Array, axis: int) -> Array:
    result: Array = x - max_over(x, (axis,))
    # The peak's own term, 1, is left out of the sum, or it would swallow the terms of tiny probabilities.
    is_peak = result == 0
    others = sum_over(np.exp(result) - is_peak, (axis,))
    others += np.count_nonzero(is_peak, axis, keepdims=True) - 1
    result -= np.log1p(others)
    return result


def _hardmax(x: Array, axis: int) -> Array:
    result = np.zeros(x.shape, x.dtype)
    if x.size:
        np.put_along_axis(result, widened(x).argmax(axis, keepdims=True), 1, axis)
    return result


def _register(op_type: str, function: Callable[[Array, int], Array], is_continuous: bool) -> None:
    @operators.register(op_type, since=13)
    @fresh
    def along_axis(x: Array, *, axis: int) -> Array:
        return function(x, shapes.normalize_axis(axis, x.ndim))

    @operators.register(op_type, until=13)
    @fresh
    def from_axis_on(x: Array, *, axis: int) -> Array:
        return function(x.reshape(shapes.flattened(x.shape, shapes.normalize_axis(axis, x.ndim))), 1).reshape(x.shape)

    if is_continuous:
        widens(along_axis)
        widens(from_axis_on)


_register("Softmax", softmax, is_continuous=True)
_register("LogSoftmax", log_softmax, is_continuous=True)
_register("Hardmax", _hardmax, is_continuous=False)
