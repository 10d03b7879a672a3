"""One run of a part: what its segments and the host's steps share, in every graph that is nested in it."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from onnx_gpu.device import transfer
from onnx_gpu.device.arena import Block, mark_all_used
from onnx_gpu.device.stream import Work
from onnx_gpu.device.tensor import DeviceTensor
from onnx_gpu.errors import OnnxGpuError, OutOfMemory
from onnx_gpu.execution.provider import RunContext
from onnx_gpu.providers.cuda.planning.binding import Binding
from onnx_gpu.providers.cuda.running.resources import Resources
from onnx_gpu.providers.cuda.running.run_state import Pinned, RunState
from onnx_gpu.providers.cuda.running.statistics import Statistics

# A tensor is an array if it came from the host or the host has worked it out, and otherwise it is on the device.
AnyTensor: TypeAlias = DeviceTensor | NDArray[Any]

# An array this small travels with a segment's parameters at no cost, and stays where the host can read it.
SMALL_BYTES = 1024


class Run:
    def __init__(self, resources: Resources, statistics: Statistics, state: RunState, context: RunContext) -> None:
        self.resources, self.statistics, self.state = resources, statistics, state
        self.stream, self.check_stop, self.profiler = (
            context.stream or state.stream,
            context.check_stop,
            context.profiler,
        )
        # Each work takes on the fault of the one before, so the last tells of the whole run, and tells only once.
        self.last_work: Work | None = None
        self.node_name: str | None = None  # of the node that the host is driving
        # For `explain`, by segment or node. One that runs many times keeps its last entry.
        self.activity: dict[object, Binding | dict[str, Any]] = {}

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceTensor:
        nbytes = math.prod(shape) * dtype.itemsize
        try:
            block = self.resources.allocate(nbytes)
        except OutOfMemory:
            self.state.drop_memory()  # it holds nothing between segments
            block = self.resources.allocate(nbytes)
        return DeviceTensor._over(block, shape, dtype, self.resources.device.id)

    def on_device(self, tensor: AnyTensor) -> DeviceTensor:
        if isinstance(tensor, DeviceTensor):
            return tensor
        uploaded = self.allocate(tensor.shape, tensor.dtype)
        uploaded._block.mark_written(transfer.upload(uploaded.ptr, tensor, self.stream))
        return uploaded

    def on_host(self, tensor: AnyTensor) -> NDArray[Any]:
        return tensor.numpy(stream=self.stream) if isinstance(tensor, DeviceTensor) else tensor

    def order_after_writers(self, read: Iterable[Block]) -> list[Work]:
        """Gives the earlier work that may yet fail, of this run or behind the blocks."""
        earlier = {self.last_work: None}
        for block in read:
            earlier[block.last_write] = None
        suspects = []
        for work in earlier:
            if work:
                if not work.fence.seen_done:
                    work.order_before(self.stream)
                if work.may_fail:
                    suspects.append(work)
        return suspects

    def record_work(
        self,
        read: Collection[Block],
        written: Collection[Block],
        follows: Iterable[Work],
        pinned: Pinned | None = None,
        read_fault: Callable[[], OnnxGpuError | None] | None = None,
        spared: Collection[Block] = (),
    ) -> Work:
        """Mark the end of what has been queued, so that its memory, its owners and its fault all wait for it.

        The `spared` blocks are among those written, and still hold what they did if the work fails.
        """
        state = self.state
        used = [*read, *written, state.slab, state.staging]
        if pinned:
            used.append(pinned.block)
        owners = [block.owner for block in used if block.owner is not None]
        work = self.last_work = Work(self.stream, read_fault, owners or None, follows)
        mark_all_used(used, work)
        state.end(work, pinned)
        for block in written:
            block.last_write = work
        if spared and read_fault:
            harmless = work.without_own_fault(self.stream)
            for block in spared:
                block.last_write = harmless
        return work


def map_tensors(function: Callable[[AnyTensor], AnyTensor], value: Any) -> Any:
    """Apply `function` to a tensor, or to those in a sequence or an optional."""
    if isinstance(value, list):
        return [map_tensors(function, item) for item in value]
    return None if value is None else function(value)
