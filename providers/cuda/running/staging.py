"""Lays out what crosses the bus in a run, so that it takes one copy each way.

A pinned block and a device block have the same layout:

    | parameters | inputs from the host | error record | outputs for the host |
    '------------------- copied to the device ---------'
                                        '-------- copied back ----------------'

The parameters come first because graphs freeze their address. The copy to the device also clears the error record.
"""

from collections.abc import Sequence

from onnx_gpu.device.arena import align
from onnx_gpu.providers.cuda.planning.binding import Binding
from onnx_gpu.providers.cuda.values.memory import Buffer


class StagingLayout:
    def __init__(self, binding: Binding, inputs_on_device: Sequence[bool], outputs_on_device: Sequence[bool]) -> None:
        plan = binding.plan
        self.offsets: dict[Buffer, int] = {}
        self.nbytes = binding.parameters.nbytes

        def place(buffer: Buffer) -> None:
            self.offsets[buffer] = align(self.nbytes)
            self.nbytes = self.offsets[buffer] + binding.nbytes(buffer)

        for buffer, on_device in zip(plan.inputs, inputs_on_device, strict=True):
            if buffer and not on_device:
                place(buffer)
        place(plan.error_record)
        self.upload_bytes, self.download_start = self.nbytes, self.offsets[plan.error_record]
        for output, on_device in zip(plan.outputs, outputs_on_device, strict=True):
            if output.buffer and not on_device:
                place(output.buffer)
        self.has_host_outputs = self.nbytes > self.upload_bytes
        self.download_bytes = self.nbytes - self.download_start if self.has_host_outputs or plan.checks_indices else 0
