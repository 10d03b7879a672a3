"""A plan bound to one run's sizes: its bucket, its parameters and the shapes of its outputs."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_gpu._util import picker
from onnx_gpu.device.device import Device
from onnx_gpu.errors import OnnxGpuError
from onnx_gpu.operators.failures import index_out_of_range, node_failure
from onnx_gpu.providers.cuda.codegen.kernel_text import Parameter
from onnx_gpu.providers.cuda.planning.buckets import ShapeBuckets
from onnx_gpu.providers.cuda.planning.call_groups import CallGroups
from onnx_gpu.providers.cuda.planning.description import describe_plan
from onnx_gpu.providers.cuda.planning.lowering import Output
from onnx_gpu.providers.cuda.planning.plan import Plan
from onnx_gpu.providers.cuda.planning.signature import Signature
from onnx_gpu.providers.cuda.sizes.compiled import compile_sizes
from onnx_gpu.providers.cuda.sizes.polynomial import Operand, Polynomial, plain
from onnx_gpu.providers.cuda.values.memory import Buffer


class Binder:
    """What all bindings of a plan share. It, and a `Binding`, raise CallsRefused if a library cannot take the sizes."""

    def __init__(self, plan: Plan, signature: Signature, device: Device, max_spare_bytes: int) -> None:
        self.plan = plan
        self.calls = CallGroups(plan.library_calls, signature.sizes, device)
        self.buckets = ShapeBuckets(plan, self.calls, device, max_spare_bytes)
        # What is the same in every run is filled in for each binding. Addresses and draws are left for each run.
        numbers: dict[Parameter, int] = {node: number for number, node in enumerate(plan.checked_nodes, 1)}
        numbers |= {site: number for number, site in enumerate(plan.overflow_sites, 1)}
        parameters = [each if isinstance(each, Polynomial) else numbers.get(each, 0) for each in plan.parameters]
        addressed = {slot: each for slot, each in enumerate(plan.parameters) if isinstance(each, Buffer)}
        self.address_slots, self.addresses_in = np.array(list(addressed), np.intp), picker(list(addressed.values()))
        self.evaluate = compile_sizes(
            (
                parameters,
                [buffer.nbytes if buffer else 0 for buffer in plan.inputs],
                [list(map(plain, output.shape)) for output in plan.outputs],
                [output.buffer.nbytes if output.buffer else 0 for output in plan.outputs],
            )
        )


class Binding:
    input_bytes: tuple[int, ...]
    output_shapes: tuple[tuple[int, ...], ...]
    output_bytes: tuple[int, ...]

    def __init__(self, binder: Binder, signature: Signature) -> None:
        self.plan, self.input_shapes = binder.plan, signature.shapes
        self._binder, self._sizes = binder, signature.sizes
        self.bucket = binder.buckets.bucket_for(self._sizes)
        parameters, self.input_bytes, self.output_shapes, self.output_bytes = binder.evaluate(self._sizes)
        self.parameters = np.array(parameters, np.int64)

    def parameters_with(self, external: Mapping[Buffer, int]) -> NDArray[np.int64]:
        parameters = self.parameters.copy()
        parameters[self._binder.address_slots] = self._binder.addresses_in(external)
        return parameters

    def evaluate(self, size: Operand) -> int:
        size = plain(size)
        return size if isinstance(size, int) else size.evaluate(self._sizes)

    def nbytes(self, buffer: Buffer) -> int:
        return self.evaluate(buffer.size) * buffer.dtype.itemsize

    def capacity_of(self, buffer: Buffer) -> int:
        """The bytes that a library may touch, which are more than `nbytes` where it is given spare rows."""
        if buffer.kind != "activation":
            return self.nbytes(buffer)
        return self.bucket.capacity.nbytes[self.plan.activation_sizes.index(buffer.nbytes)]

    def host_output(self, output: Output) -> NDArray[Any]:
        assert output.values is not None
        if output.values.dtype != object:
            return output.values
        return np.array(list(map(self.evaluate, output.values.flat)), output.dtype).reshape(output.values.shape)

    def fault_of(self, error_record: Sequence[int]) -> OnnxGpuError | None:
        number, index, size, *flags = error_record
        if number == 0:
            return None
        if number < 0:
            monitor = self.plan.segment.overflow_monitor
            assert monitor is not None
            return monitor.report([site.nodes for site in itertools.compress(self.plan.overflow_sites, flags)])
        node = self.plan.checked_nodes[number - 1]
        shapes = [None if shape is None else list(map(self.evaluate, shape)) for shape in self.plan.input_shapes[node]]
        return node_failure(node, shapes, index_out_of_range(index, max(size, ~size), from_end=size >= 0))

    def explain(self) -> dict[str, Any]:
        described = describe_plan(self.plan, self.evaluate, self.bucket.slab)
        return described | {"workspace_bytes": self.bucket.workspace_bytes}
