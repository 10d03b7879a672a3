"""Graph passes that help every provider. Each returns whether it changed anything."""

import functools
from collections.abc import Callable

import onnx_ir as ir

from onnx_gpu.execution.provider import Provider
from onnx_gpu.graph.passes.constant_budget import ConstantBudget
from onnx_gpu.graph.passes.fold_constants import fold_constants
from onnx_gpu.graph.passes.fold_into_convolution import fold_into_convolution
from onnx_gpu.graph.passes.merge_duplicates import merge_duplicates
from onnx_gpu.graph.passes.remove_identities import remove_identities
from onnx_gpu.graph.passes.remove_unused import remove_unused
from onnx_gpu.ir.structure import all_graphs
from onnx_gpu.operators.failures import reporting_exhaustion

_MAX_ROUNDS = 10


@reporting_exhaustion("optimising the model")
def optimize(graph: ir.Graph, host: Provider, *, merges: bool = True) -> None:
    """Repeat the passes until none finds anything. `host` computes the constants."""
    budget = ConstantBudget(graph)
    passes: list[Callable[[ir.Graph], bool]] = [
        remove_unused,  # first, since the others count a value's readers
        remove_identities,
        functools.partial(fold_constants, host=host, budget=budget),
        *[merge_duplicates] * merges,
        functools.partial(fold_into_convolution, budget=budget),
    ]
    for _ in range(_MAX_ROUNDS):
        changes = [run_pass(nested) for nested in all_graphs(graph) for run_pass in passes]
        if not any(changes):
            return
