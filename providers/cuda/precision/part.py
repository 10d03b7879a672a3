"""A compiled part in mixed precision. The executor names its outputs by the model's values, and it by their copies."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import onnx_ir as ir

from onnx_gpu.provider import Part, RunContext
from onnx_gpu.providers.cuda.precision.rewrite import in_mixed_precision
from onnx_gpu.providers.cuda.running.direct_run import DirectRun
from onnx_gpu.providers.cuda.running.part import CudaPart
from onnx_gpu.providers.cuda.running.resources import Resources
from onnx_gpu.providers.cuda.values.element_types import DType


class MixedPrecisionPart(CudaPart):
    def __init__(self, part: Part, resources: Resources, dtype: DType) -> None:
        rewritten = in_mixed_precision(part, dtype)
        super().__init__(rewritten, resources)
        self._copies = dict(zip(part.outputs, rewritten.outputs, strict=True))

    def direct_run(self, wanted: Collection[ir.Value]) -> DirectRun | None:
        originals = {self._copies[value]: value for value in wanted}
        if run := super().direct_run(originals):
            run.outputs = tuple(originals[value] for value in run.outputs)
        return run

    def run(self, inputs: Sequence[Any], on_device: Sequence[bool], context: RunContext) -> list[Any]:
        if context.targets:
            targets = {self._copies[value]: target for value, target in context.targets.items()}
            context = dataclasses.replace(context, targets=targets)
        return super().run(inputs, on_device, context)
