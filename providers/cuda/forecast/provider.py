"""Stands where the CUDA provider would: it takes the same nodes, but its parts are only planned."""

from collections.abc import Mapping
from typing import Any

from onnx_gpu.errors import InvalidArgument
from onnx_gpu.execution.provider import CompiledPart, Part
from onnx_gpu.providers.cuda.forecast.part import ForecastPart
from onnx_gpu.providers.cuda.options import CudaOptions
from onnx_gpu.providers.cuda.precision.rewrite import Conversion
from onnx_gpu.providers.cuda.provider import NARROW_TYPES, CudaProvider
from onnx_gpu.providers.cuda.target import Target


class ForecastProvider(CudaProvider):
    def __init__(self, options: Mapping[str, Any], architecture: int) -> None:
        self._parsed = CudaOptions.parse(options)
        self._target = Target.typical(architecture, self._parsed.use_tf32)
        self.device_id, self.options = self._parsed.device_id, self._parsed.as_strings()
        if self._parsed.precision == "bf16" and not self._target.has_bfloat16:
            raise InvalidArgument(f"precision bf16 needs compute capability 8.0, not {architecture / 10}; use fp16")

    def compile(self, part: Part) -> CompiledPart:
        monitor = None
        if (narrow_type := NARROW_TYPES.get(self._parsed.precision)) is not None:
            conversion = Conversion(part, narrow_type, self._parsed.fp32_nodes)
            part, monitor = conversion.part, conversion.new_monitor()
        return ForecastPart(part, self._target, monitor)
