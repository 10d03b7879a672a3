"""Lets a small reduction of the inputs, such as a mask's lengths, ride in the launch of an earlier kernel.

The two share nothing but the launch, which would cost such a reduction more than its work does.
"""

import dataclasses

from onnx_gpu.providers.cuda.fusion.kernels import FusedKernel
from onnx_gpu.providers.cuda.fusion.loops import iteration_count, row_reductions
from onnx_gpu.providers.cuda.sizes.polynomial import example_of

MAX_RIDERS = 4  # each adds to the arguments and the registers of the kernel that takes it
_MAX_RIDING_ELEMENTS = 1 << 16


def may_ride(kernel: FusedKernel) -> bool:
    """Whether it is small, and only stores a value for each row, which no caller sees."""
    reductions = row_reductions([store.value for store in kernel.stores])
    if not reductions or kernel.rows != frozenset(kernel.variables):
        return False
    elements = iteration_count((*kernel.variables, *reductions[0].over))
    return example_of(elements) <= _MAX_RIDING_ELEMENTS and all(each.kind == "activation" for each in kernel.writes)


def with_rider(host: FusedKernel, rider: FusedKernel) -> FusedKernel:
    nodes = tuple(dict.fromkeys((*host.nodes, *rider.nodes)))
    return dataclasses.replace(host, riders=(*host.riders, rider), nodes=nodes)
