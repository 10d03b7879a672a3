"""Memory for the outputs that a segment leaves on the device: the caller's own tensors, or fresh ones."""

from collections.abc import Sequence

from onnx_gpu.device.arena import align
from onnx_gpu.device.tensor import DeviceTensor
from onnx_gpu.providers.cuda.planning.binding import Binding
from onnx_gpu.providers.cuda.running.resources import Resources

# This many outputs of one size, from a run that was given as many device tensors, are the layers of a cache. They live
# and die together, so they share an allocation.
_MIN_IN_ONE_ALLOCATION = 8
_SIZES_PER_DOUBLING = 8


def allocate_outputs(
    binding: Binding, positions: Sequence[int], device_inputs: int, resources: Resources
) -> dict[int, DeviceTensor]:
    by_size: dict[int, list[int]] = {}
    for position in positions:
        by_size.setdefault(binding.output_bytes[position], []).append(position)
    outputs, shapes, device_id = binding.plan.outputs, binding.output_shapes, resources.device.id
    tensors = {}
    for nbytes, alike in by_size.items():
        if not _MIN_IN_ONE_ALLOCATION <= len(alike) <= device_inputs:
            blocks = [resources.allocate(nbytes) for _ in alike]
        else:
            blocks = resources.allocate(_rounded_up(len(alike) * align(nbytes))).split(len(alike), nbytes)
        for position, block in zip(alike, blocks, strict=True):
            tensors[position] = DeviceTensor._over(block, shapes[position], outputs[position].dtype, device_id)
    return tensors


def _rounded_up(nbytes: int) -> int:
    """So that the memory which one step frees still fits the next step's longer cache."""
    return align(nbytes, max((1 << nbytes.bit_length()) // (2 * _SIZES_PER_DOUBLING), 1))
