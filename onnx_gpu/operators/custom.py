"""The operators that users have registered, as `onnx_gpu.extension` leaves them once it has checked them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from onnx_gpu.operators.shape_rule import ShapeRule

OutputType: TypeAlias = np.dtype[Any] | int  # an element type, or the position of the input whose type it has


@dataclass(frozen=True)
class CustomKernel:
    source: str
    function: str
    shapes: ShapeRule
    threads: int


@dataclass(frozen=True)
class CustomOperator:
    schema: OpSchema
    output_types: Sequence[OutputType]
    attribute_types: Mapping[str, OpSchema.AttrType]  # in the order that they were declared in
    function: Callable[..., Any]
    is_pure: bool
    composition: onnx.FunctionProto | None
    kernel: CustomKernel | None

    def output_dtypes(self, input_dtypes: Sequence[np.dtype[Any]]) -> list[np.dtype[Any]]:
        return [input_dtypes[each] if isinstance(each, int) else each for each in self.output_types]


CUSTOM_OPERATORS: dict[tuple[str, str], CustomOperator] = {}


def custom_operator(node: ir.Node) -> CustomOperator | None:
    return CUSTOM_OPERATORS.get((node.domain, node.op_type))
