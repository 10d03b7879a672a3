"""`CPUExecutionProvider`: runs any node, one at a time, with numpy."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_gpu.execution.provider import CPU, Part, RunContext
from onnx_gpu.operators.custom import custom_operator
from onnx_gpu.providers.cpu.program import Program
from onnx_gpu.providers.cpu.registry import operators
from onnx_gpu.providers.cpu.threads import ThreadLimit

# numpy copies an operand that is broadcast into a buffer whenever its rows are shorter than that. At the default of
# 8192, adding a bias to each channel takes up to three times as long.
_UFUNC_BUFFER_ELEMENTS = 512


class CpuProvider:
    name = CPU
    device_id: int | None = None

    def __init__(self, options: Mapping[str, Any], threads: int, is_deterministic: bool = False) -> None:
        """onnxruntime's options for its CPU provider all concern its arena, so none has any effect here."""
        self.options: Mapping[str, str] = {}
        self._limit = ThreadLimit(threads, is_deterministic) if threads > 0 or is_deterministic else None

    @staticmethod
    def why_unavailable() -> str | None:
        return None

    def implements(self, node: ir.Node) -> bool:
        return custom_operator(node) is not None or operators.find(node) is not None

    def supports(self, node: ir.Node) -> str | None:
        return operators.why_not(node, self.supports)

    def compile(self, part: Part) -> "CpuPart":
        return CpuPart(Program(part), self._limit)


class CpuPart:
    def __init__(self, program: Program, limit: ThreadLimit | None) -> None:
        self._program = program
        self._thread_limit = limit or contextlib.nullcontext()

    def run(self, inputs: Sequence[Any], on_device: Sequence[bool], context: RunContext) -> list[Any]:
        with self._thread_limit, np.errstate(all="ignore"):  # infinities and NaN are ordinary values in a model
            np.setbufsize(_UFUNC_BUFFER_ELEMENTS)  # it ends with the `errstate`
            return self._program.run_in(context, inputs)

    def explain(self) -> dict[str, Any]:
        return {"steps": len(self._program)}
