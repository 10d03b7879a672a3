"""Finds the values that 16 bits would ruin: by their range, or because every bit of them counts."""

from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_gpu.ir.quantized_weights import dequantizer_behind
from onnx_gpu.ir.structure import constant_of, is_operator
from onnx_gpu.ir.types import type_of
from onnx_gpu.providers.cuda.planning.host_knowledge import host_inputs
from onnx_gpu.providers.cuda.precision import roles
from onnx_gpu.providers.cuda.precision.dataflow import (
    Dataflow,
    among,
    float_results,
    floats,
    has_role,
    scales,
    variables,
)
from onnx_gpu.providers.cuda.values.element_types import FLOAT32, DType, highest, is_float

# The inputs that are floats and still say where something is.
_POSITION_INPUTS = {"OneHot": 0, "GridSample": 1, "RoiAlign": 1, "MaxRoiPool": 1}


class Hazards:
    def __init__(self, flow: Dataflow, dtype: DType) -> None:
        self._flow = flow
        self._limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
        self._magnitudes: dict[ir.Value, float] = {}
        self.exact = self._leading_to_indices() | self._angles()  # whose producers must not round them
        self.counts = self._counts()  # positions and sizes, which pass the whole numbers that 16 bits have
        squares = [node for node in flow.operations if is_operator(node, "Mul") and node.inputs[0] is node.inputs[1]]
        self.huge = self._masks() | flow.downstream(
            float_results([*flow.nodes(roles.GROWTH), *squares]),
            lambda node: has_role(node, roles.KEEPS_MAGNITUDE) or scales(node),
        )

    def fits(self, constant: ir.Value) -> bool:
        """Whether a constant neither overflows, nor lies wholly among the subnormal numbers."""
        largest = self._magnitude(constant)
        return largest == 0 or float(self._limits.smallest_normal) <= largest <= float(self._limits.max)

    def _magnitude(self, constant: ir.Value) -> float:
        if constant_of(constant) is None and (dequantizer := dequantizer_behind(constant.producer())):
            codes, scale = filter(None, dequantizer.inputs[:2])
            dtype = type_of(codes).leaf_dtype
            largest = ml_dtypes.finfo(dtype).max if is_float(dtype) else highest(dtype)  # type: ignore[no-untyped-call]
            return float(largest) * self._magnitude(scale)
        if constant not in self._magnitudes:
            array = constant_of(constant)
            assert array is not None
            self._magnitudes[constant] = _largest_magnitude(array)
        return self._magnitudes[constant]

    def _leading_to_indices(self) -> set[ir.Value]:
        """Not what is only compared, as by ArgMax: there a rounding error only decides between near ties."""
        ends: list[ir.Value] = []
        for node, operation in self._flow.operations.items():
            ends += floats(host_inputs(operation))
            if is_operator(node, "Cast", "CastLike") and _is_integer(node.outputs[0], least_bytes=2):
                ends += floats(node.inputs[:1])
            elif is_operator(node, *_POSITION_INPUTS):
                ends += floats([node.inputs[_POSITION_INPUTS[node.op_type]]])
        return self._flow.upstream(ends, lambda _: True)

    def _angles(self) -> set[ir.Value]:
        """Back to the nearest product, which may be that of positions and frequencies.

        A sine of a convolution is an activation function, so that convolution is not affected.
        """
        angles = (value for node in self._flow.nodes(roles.PERIODIC) for value in floats(node.inputs))
        found = self._flow.upstream(angles, lambda node: not has_role(node, roles.PRODUCTS))
        return found.difference(float_results(self._flow.nodes(roles.CONVOLUTIONS)))

    def _counts(self) -> set[ir.Value]:
        """The floats that follow from wide integers and constants alone."""
        integers: list[ir.Value] = []
        measured = floats(self._flow.inputs)
        for node in self._flow.operations:
            is_cast = is_operator(node, "Cast", "CastLike") and _is_integer(node.inputs[0], least_bytes=2)
            is_look_up = is_operator(node, "Gather") and not variables(node.inputs[:1])
            if is_cast or is_operator(node, "Range"):
                integers += float_results([node])
            elif is_look_up or not (has_role(node, roles.ARITHMETIC) or is_operator(node, "ConstantOfShape")):
                measured += float_results([node])
        arithmetic = among(roles.ARITHMETIC)
        return self._flow.downstream(integers, arithmetic) - self._flow.downstream(measured, arithmetic)

    def _masks(self) -> set[ir.Value]:
        """What may hold a number such as -1e9, the lowest float or an infinity."""
        carries = among(roles.KEEPS_MAGNITUDE | {"Mul"})
        largest = float(self._limits.max)
        masks: list[ir.Node] = []
        for node, operation in self._flow.operations.items():
            if is_operator(node, "ConstantOfShape") and (filling := operation.keywords.get("value")) is not None:
                magnitudes = [_largest_magnitude(filling)]
            elif carries(node):
                magnitudes = [self._magnitude(value) for value in floats(operation.inputs) if not variables([value])]
            else:
                continue
            if not all(magnitude <= largest for magnitude in magnitudes):
                masks.append(node)
        return self._flow.downstream(float_results(masks), carries)


def _is_integer(value: ir.Value | None, least_bytes: int) -> bool:
    """Bytes are pixels or quantised codes, rather than indices."""
    return value is not None and (dtype := type_of(value).leaf_dtype).kind in "iu" and dtype.itemsize >= least_bytes


def _largest_magnitude(array: NDArray[Any]) -> float:
    """NaN if any element is. A weight is only read, never copied."""
    if array.dtype != FLOAT32:
        array = array.astype(np.float64)
    return float(np.maximum(array.max(initial=0), -array.min(initial=0)))
