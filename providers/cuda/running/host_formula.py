"""Works out a loop's counters, a condition or a position on the host, with the formulas that lowering would use.

As part of a segment, each value of a counter would need a binding, and each outcome of a comparison a plan.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_gpu.device.device import AMPERE
from onnx_gpu.ir.structure import constant_of, reads_only_shape
from onnx_gpu.ir.types import type_of
from onnx_gpu.operators.failures import OPERATOR_ERRORS, node_failure
from onnx_gpu.operators.registry import Operation
from onnx_gpu.providers.cuda.choices import Choices
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.planning.host_knowledge import MAX_STEERING_ELEMENTS
from onnx_gpu.providers.cuda.planning.segments import Segment
from onnx_gpu.providers.cuda.running.run import AnyTensor, Run
from onnx_gpu.providers.cuda.running.staging import Destination
from onnx_gpu.providers.cuda.sizes.dim import Guards
from onnx_gpu.providers.cuda.target import Target
from onnx_gpu.providers.cuda.values.host import host_values
from onnx_gpu.providers.cuda.values.memory import Buffer
from onnx_gpu.providers.cuda.values.tensor import Tensor, from_array, in_buffer

_REMEMBERED_RESULTS = 1024


class _Given(NamedTuple):
    shape: tuple[int, ...]
    content: bytes | None


class HostFormulaRunner:
    def __init__(
        self, segment: Segment, on_device: Callable[[Sequence[Any], tuple[Destination, ...], Run], list[Any]]
    ) -> None:
        self.inputs, self.outputs, (operation,) = segment.inputs, segment.outputs, segment.operations
        self._on_device = on_device
        self._destinations: tuple[Destination, ...] = tuple("device" for _ in self.outputs)
        self._reads_only_shape = reads_only_shape(operation.node)
        self._results_for = functools.lru_cache(_REMEMBERED_RESULTS)(_Formula(operation, self.inputs).evaluate)

    def run(self, inputs: Sequence[AnyTensor], run: Run) -> Sequence[AnyTensor]:
        results = None
        if self._reads_only_shape:
            results = self._results_for(*(_Given(tensor.shape, None) for tensor in inputs))
        elif all(math.prod(tensor.shape) <= MAX_STEERING_ELEMENTS for tensor in inputs):
            results = self._results_for(*(_Given(tensor.shape, run.on_host(tensor).tobytes()) for tensor in inputs))
        return self._on_device(inputs, self._destinations, run) if results is None else results


class _Formula(NamedTuple):
    """Apart from the runner, whose cache would otherwise refer back to it, and keep a closed session's memory."""

    operation: Operation
    inputs: Sequence[ir.Value]

    def evaluate(self, *given: _Given) -> tuple[NDArray[Any], ...] | None:
        operation, guards = self.operation, Guards()
        tensors = {
            value: _tensor(each, type_of(value).leaf_dtype) for value, each in zip(self.inputs, given, strict=True)
        }
        tensors |= {
            value: from_array(array)
            for value in operation.inputs
            if value and (array := constant_of(value)) is not None
        }
        inputs = [tensors[value] if value else None for value in operation.inputs]
        # For a reduction. Its few elements make one row on any card.
        builder = Builder(guards, Target.typical(AMPERE, allow_tf32=False), Choices())
        builder.node = operation.node
        try:
            results = operation(
                [
                    host_values(tensor, guards) if tensor and position in operation.host_positions else tensor
                    for position, tensor in enumerate(inputs)
                ],
                builder=builder,
            )
            wanted = [results[position] for position, value in enumerate(operation.outputs) if value.name]
            if any(tensor.size > MAX_STEERING_ELEMENTS for tensor in wanted):
                return None
            arrays = tuple(np.array(host_values(tensor, guards)) for tensor in wanted)
        except OPERATOR_ERRORS as error:
            shapes = [list(map(int, tensors[value].shape)) if value else None for value in operation.node.inputs]
            raise node_failure(operation.node, shapes, error) from error
        for array in arrays:
            array.flags.writeable = False  # so that a caller is given a copy of what later runs will read
        return arrays


def _tensor(given: _Given, dtype: np.dtype[Any]) -> Tensor:
    if given.content is None:
        return in_buffer(Buffer("external", dtype, math.prod(given.shape)), given.shape)
    return from_array(np.frombuffer(given.content, dtype).reshape(given.shape))
