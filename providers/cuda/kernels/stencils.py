"""Ends the kernel of a stencil, such as a depthwise convolution, at the first operation that is not pointwise.

A formula would fuse into anything. But only a map over its own elements can share loads between neighbouring outputs,
and in a reduction or behind a resize it would be computed slowly, or several times.
"""

from collections.abc import Callable, Sequence
from typing import Any

from onnx_gpu.providers.cuda.fusion.builder import Builder, UndecidedCall
from onnx_gpu.providers.cuda.values.tensor import Tensor, lazy_ancestry, lazy_sources
from onnx_gpu.providers.cuda.values.tracing import is_pointwise_in


class Stencil(Tensor):
    """A formula that sums over a sliding window."""


def finish_stencils(
    lower: Callable[[], tuple[Tensor, ...]], arguments: Sequence[Any], builder: Builder
) -> tuple[Tensor, ...]:
    """Lower a node. Each argument that has a stencil behind it is stored, unless the results can join its kernel."""
    tensors = dict.fromkeys(each for each in arguments if isinstance(each, Tensor))
    unfinished = [each for each in tensors if any(isinstance(behind, Stencil) for behind in lazy_ancestry(each))]
    withheld = list(map(_Withheld, unfinished))
    results = lower()
    ending = [each for each in unfinished if not all(_can_join(result, each) for result in results if result)]
    for each in withheld:
        each.give_back()
    for tensor in ending:
        builder.store(tensor)
    return results


class _Withheld(UndecidedCall):
    """Hides a tensor's formula while a node is lowered, so that a kernel which the node launches has it stored."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._formula = tensor, tensor.formula
        tensor.formula, tensor.call = None, self

    def give_back(self) -> None:
        self._tensor.formula, self._tensor.call = self._formula, None

    def make(self, result: Tensor, builder: Builder) -> None:
        self.give_back()
        builder.store(result)


def _can_join(result: Tensor, argument: Tensor) -> bool:
    sources = lazy_sources(result)
    if argument in sources:
        return is_pointwise_in(result, argument)
    return all(source.view for source in sources)  # or it may be the operand of a lazy call
