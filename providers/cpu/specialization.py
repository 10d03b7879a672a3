"""What operators work out once, and not in every run: a kernel for each set of shapes, and tables for each node."""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import onnx_ir as ir

from onnx_gpu.ir.structure import constant_of
from onnx_gpu.providers.cpu.registry import Kernel

_Table = TypeVar("_Table")

# For each node. Beyond this its shapes churn, and specializing costs little more than a plain operator.
MAX_KERNELS = 32
_TABLES = "cpu_tables"  # their key in a node's metadata


def with_kept_kernels(specializer: Callable[..., Kernel], varying: Sequence[int], host: Collection[int]) -> Kernel:
    """The specializer as an ordinary operator. `varying` has the positions of the inputs that are not constant."""
    kernels: dict[Hashable, Kernel] = {}
    key_of = _key_reader(varying, [position for position in varying if position in host])

    def run(*inputs: Any) -> Any:
        key = key_of(inputs)
        kernel = kernels.get(key)
        if kernel is None:
            if len(kernels) >= MAX_KERNELS:
                kernels.clear()  # unlike an order of use, this needs no lock
            kernel = kernels[key] = specializer(*inputs)
        return kernel(*inputs)

    return run


def _key_reader(shaped: Sequence[int], valued: Sequence[int]) -> Callable[[Sequence[Any]], Hashable]:
    """The common cases are spelt out, since a comprehension costs as much as a small operator."""
    match shaped, valued:
        case [only], []:
            return lambda inputs: inputs[only].shape
        case [first, second], []:
            return lambda inputs: (inputs[first].shape, inputs[second].shape)
    return lambda inputs: (*[inputs[at].shape for at in shaped], *[inputs[at].tobytes() for at in valued])


def prepared(node: ir.Node, build: Callable[[], _Table], from_inputs: Iterable[int] = ()) -> _Table:
    """`build()`, remembered if the inputs that it reads are all constants. Two threads may both build; either wins."""
    if _TABLES in node.meta:
        kept: _Table = node.meta[_TABLES]
        return kept
    table = build()
    sources = [node.inputs[position] for position in from_inputs if position < len(node.inputs)]
    if all(value is None or constant_of(value) is not None for value in sources):
        node.meta[_TABLES] = table
    return table
