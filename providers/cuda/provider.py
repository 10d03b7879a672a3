"""The CUDA provider as a session sees it."""

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from onnx_gpu.device.device import why_cuda_is_unusable
from onnx_gpu.graph.structure import present_outputs
from onnx_gpu.graph.types import type_of
from onnx_gpu.operators.registry import UnsupportedNode
from onnx_gpu.provider import CUDA, CompiledPart, Part
from onnx_gpu.providers.cuda import ops  # noqa: F401  (fills the registry)
from onnx_gpu.providers.cuda.options import CudaOptions
from onnx_gpu.providers.cuda.registry import operators
from onnx_gpu.providers.cuda.running.part import CudaPart
from onnx_gpu.providers.cuda.running.resources import Resources
from onnx_gpu.providers.cuda.values.element_types import is_supported


class CudaProvider:
    name = CUDA

    def __init__(self, options: Mapping[str, Any], threads: int) -> None:
        parsed = CudaOptions.parse(options)
        self.device_id: int | None = parsed.device_id
        self.options: Mapping[str, str] = parsed.as_strings()
        self._resources = Resources(parsed)

    @staticmethod
    def why_unavailable() -> str | None:
        return why_cuda_is_unusable()

    def implements(self, node: ir.Node) -> bool:
        return operators.find(node) is not None

    def supports(self, node: ir.Node) -> str | None:
        try:
            operators.bind(node)
        except UnsupportedNode as refusal:
            return str(refusal)
        for value in (*filter(None, node.inputs), *present_outputs(node)):
            found = type_of(value)
            if found.kind != "tensor" or not is_supported(found.leaf_dtype):
                return f"it keeps no {found} on the device"
        return None

    def compile(self, part: Part) -> CompiledPart:
        return CudaPart(part, self._resources)
