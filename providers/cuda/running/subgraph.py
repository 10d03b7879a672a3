"""A subgraph as the operator that runs it sees it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from onnx_gpu.providers.cuda.running.run import Run


@dataclasses.dataclass(frozen=True)
class Subgraph:
    """A compiled graph attribute, together with what it reads from the graphs around it in this run."""

    graph: ir.Graph
    program: Callable[[Sequence[Any], Run], list[Any]]
    captured: Sequence[Any]
    run: Run

    def __call__(self, *inputs: Any) -> list[Any]:
        return self.program([*inputs, *self.captured], self.run)

    def for_many_calls(self) -> Subgraph:
        return dataclasses.replace(self, captured=self.run.for_many_reads(list(self.captured)))
