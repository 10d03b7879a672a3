"""Lets a small row kernel ride in the launch of another, which would cost it more than its work does.

A reduction of the inputs, such as a mask's lengths, gets blocks of its own. The merge of a kernel's partial results is
its tail, which the last of its blocks to finish runs.
"""

import dataclasses

from onnx_gpu.providers.cuda.fusion.kernels import FusedKernel
from onnx_gpu.providers.cuda.fusion.loops import iteration_count, row_reductions
from onnx_gpu.providers.cuda.sizes.polynomial import example_of

MAX_RIDERS = 4  # each adds to the arguments and the registers of the kernel that takes it
_MAX_RIDING_ELEMENTS = 1 << 16
_MAX_TAIL_ELEMENTS = 1 << 14


def may_ride(kernel: FusedKernel) -> bool:
    is_private = all(each.kind == "activation" for each in kernel.writes)
    return is_private and not kernel.tail and _only_reduces(kernel, _MAX_RIDING_ELEMENTS)


def may_be_tail(kernel: FusedKernel, host: FusedKernel) -> bool:
    return host.stores_partials and not host.tail and _only_reduces(kernel, _MAX_TAIL_ELEMENTS)


def with_rider(host: FusedKernel, rider: FusedKernel) -> FusedKernel:
    return dataclasses.replace(_with_nodes_of(rider, host), riders=(*host.riders, rider))


def with_tail(host: FusedKernel, tail: FusedKernel) -> FusedKernel:
    return dataclasses.replace(_with_nodes_of(tail, host), tail=tail)


def _with_nodes_of(other: FusedKernel, host: FusedKernel) -> FusedKernel:
    return dataclasses.replace(host, nodes=tuple(dict.fromkeys((*host.nodes, *other.nodes))))


def _only_reduces(kernel: FusedKernel, most_elements: int) -> bool:
    """Whether it is that small, and stores only values for whole rows."""
    reductions = row_reductions([store.value for store in kernel.stores])
    if not reductions or kernel.rows != frozenset(kernel.variables):
        return False
    return example_of(iteration_count((*kernel.variables, *reductions[0].over))) <= most_elements
