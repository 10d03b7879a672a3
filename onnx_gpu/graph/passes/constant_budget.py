"""Bounds the memory that the passes add to a model's constants. Past it, nodes are simply left for the run."""

from collections.abc import Iterable

import onnx_ir as ir

from onnx_gpu.ir.limits import MAX_TOTAL_FOLDED_GROWTH
from onnx_gpu.ir.structure import all_graphs, constant_of


class ConstantBudget:
    """Counts elements. There is room for a second copy of each stored tensor, as tied weights need."""

    def __init__(self, graph: ir.Graph) -> None:
        read = {value for nested in all_graphs(graph) for node in nested for value in node.inputs}
        self._left = MAX_TOTAL_FOLDED_GROWTH + elements_of(read)
        self._shared: set[ir.Value] = set()  # counting a value's uses takes time in proportion to them

    def is_spent(self) -> bool:
        return self._left < 0

    def spend(self, made: int, replaced: Iterable[ir.Value | None]) -> None:
        """What only one node read is given back, since it goes with that node."""
        self._left -= made
        for value in replaced:
            if value is not None and value not in self._shared:
                if len(value.uses()) == 1:
                    self._left += elements_of([value])
                else:
                    self._shared.add(value)


def elements_of(values: Iterable[ir.Value | None]) -> int:
    return sum(array.size for array in map(constant_of, set(values)) if array is not None)
