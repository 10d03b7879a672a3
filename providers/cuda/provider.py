"""The CUDA provider as a session sees it."""

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from onnx_gpu.device.device import why_cuda_is_unusable
from onnx_gpu.errors import InvalidArgument
from onnx_gpu.execution.provider import CUDA, CompiledPart, Part
from onnx_gpu.ir.structure import present_outputs, subgraphs, values_read
from onnx_gpu.ir.types import ValueType, type_of
from onnx_gpu.operators.custom import custom_operator
from onnx_gpu.providers.cuda import ops  # noqa: F401  (fills the registry)
from onnx_gpu.providers.cuda.custom import check_custom_sources
from onnx_gpu.providers.cuda.options import CudaOptions
from onnx_gpu.providers.cuda.precision.part import MixedPrecisionPart
from onnx_gpu.providers.cuda.registry import operators
from onnx_gpu.providers.cuda.running.part import CudaPart
from onnx_gpu.providers.cuda.running.resources import Resources
from onnx_gpu.providers.cuda.running.statistics import Statistics
from onnx_gpu.providers.cuda.running.weights import WeightStore
from onnx_gpu.providers.cuda.target import Target
from onnx_gpu.providers.cuda.values.element_types import BFLOAT16, FLOAT16, is_complex, is_supported

_NARROW_TYPES = {"fp16": FLOAT16, "bf16": BFLOAT16}

# Of the operators that take complex numbers, those that may do more than move them.
_LOOKS_INTO_ELEMENTS = frozenset(
    ["Col2Im", "GridSample", "NonZero", "Resize", "Scatter", "ScatterElements", "ScatterND", "Unique", "Upsample"]
)


class CudaFrontEnd:
    """Takes nodes for a target. What becomes of its parts is left to a subclass."""

    name = CUDA

    def __init__(self, options: CudaOptions, target: Target) -> None:
        self.device_id: int | None = options.device_id
        self.options: Mapping[str, str] = options.as_strings()
        self._narrow_type = _NARROW_TYPES.get(options.precision)
        if self._narrow_type == BFLOAT16 and not target.has_bfloat16:
            raise InvalidArgument(
                f"the CUDA option precision is bf16, which needs compute capability 8.0, and GPU {options.device_id} "
                f"has {target.architecture / 10}; use fp16"
            )

    def implements(self, node: ir.Node) -> bool:
        custom = custom_operator(node)
        return (custom.kernel if custom else operators.find(node)) is not None

    def supports(self, node: ir.Node) -> str | None:
        if reason := operators.why_not(node, self.supports):
            return reason
        passed_on = (value for graph in subgraphs(node) for value in graph.outputs)
        for value in (*values_read(node), *present_outputs(node), *passed_on):
            if reason := why_not_on_device(node.op_type, type_of(value)):
                return reason
        return None


class CudaProvider(CudaFrontEnd):
    def __init__(self, options: Mapping[str, Any], threads: int, is_deterministic: bool = False) -> None:
        self._resources = Resources(CudaOptions.parse(options, is_deterministic))
        self.budget = self._resources.budget
        super().__init__(self._resources.options, self._resources.target)

    @staticmethod
    def why_unavailable() -> str | None:
        return why_cuda_is_unusable()

    def compile(self, part: Part) -> CompiledPart:
        check_custom_sources(part.nodes, self._resources.device)
        if self._narrow_type is not None:
            return MixedPrecisionPart(part, self._resources, self._narrow_type)
        return CudaPart(part, self._resources, WeightStore(self._resources), Statistics())


def why_not_on_device(op_type: str, value_type: ValueType) -> str | None:
    if not _fits_the_device(value_type):
        return f"it keeps no {value_type} on the device"
    if op_type in _LOOKS_INTO_ELEMENTS and is_complex(value_type.leaf_dtype):
        return "it only moves complex numbers, and cannot compute with them"
    return None


def _fits_the_device(value_type: ValueType) -> bool:
    if value_type.element is None:
        return is_supported(value_type.leaf_dtype)
    return value_type.kind != "map" and _fits_the_device(value_type.element)
