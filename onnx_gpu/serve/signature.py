"""A model's inputs and outputs in the protocol's terms."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import ml_dtypes
import numpy as np

from onnx_gpu.errors import InvalidArgument
from onnx_gpu.ir.types import STRING
from onnx_gpu.model.signature import NodeArg

DATATYPES: dict[np.dtype[Any], str] = {
    np.dtype(bool): "BOOL",
    **{np.dtype(f"{kind}{bits}"): f"{kind.upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{np.dtype(f"float{bits}"): f"FP{bits}" for bits in (16, 32, 64)},
    np.dtype(ml_dtypes.bfloat16): "BF16",
    STRING: "BYTES",
}


@dataclass(frozen=True, slots=True)
class TensorSpec:
    name: str
    datatype: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...] | None  # -1 for a dynamic axis, and None where even the rank is unknown
    is_optional: bool

    @classmethod
    def of(cls, argument: NodeArg) -> Self | None:
        """None for what the protocol cannot carry."""
        declared = argument._type
        is_optional = declared is not None and declared.kind == "optional"
        tensor = declared.element if declared and is_optional else declared
        if tensor is None or tensor.kind != "tensor" or tensor.leaf_dtype not in DATATYPES:
            return None
        sizes = tuple(size if isinstance(size, int) else -1 for size in argument.shape)
        shape = None if argument._shape is None else sizes
        return cls(argument.name, DATATYPES[tensor.leaf_dtype], tensor.leaf_dtype, shape, is_optional)

    @property
    def listed_shape(self) -> list[int]:
        """The protocol has no way to say that a rank is unknown."""
        return [-1] if self.shape is None else list(self.shape)


class Signature:
    def __init__(self, inputs: Sequence[NodeArg], outputs: Sequence[NodeArg], max_batch_size: int) -> None:
        self.max_batch_size = max_batch_size
        self.inputs = {spec.name: spec for spec in map(TensorSpec.of, inputs) if spec}
        self.outputs = {spec.name: spec for spec in map(TensorSpec.of, outputs) if spec}
        self.required = {name for name, spec in self.inputs.items() if not spec.is_optional}
        self.outputs_left_out = [argument for argument in outputs if argument.name not in self.outputs]
        for argument in inputs:
            if argument.name not in self.inputs:
                raise InvalidArgument(f"input {argument.name!r} is a {argument.type}, which the protocol cannot carry")
        if not self.outputs:
            types = [argument.type for argument in outputs]
            raise InvalidArgument(f"the protocol can carry none of the outputs, which are {types}")
        if max_batch_size:
            self._check_batch_axes()

    def _check_batch_axes(self) -> None:
        if not self.required:
            raise InvalidArgument("a model without inputs cannot have a max_batch_size")
        for role, specs in ("input", self.inputs), ("output", self.outputs):
            for spec in specs.values():
                if spec.shape is not None and spec.shape[:1] != (-1,):
                    raise InvalidArgument(
                        f"max_batch_size needs a dynamic first axis, and {role} {spec.name!r} has shape "
                        f"{spec.listed_shape}"
                    )
