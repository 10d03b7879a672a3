"""Refuses a model once, naming all that it needs and no provider has."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_gpu import errors
from onnx_gpu.execution.provider import Provider
from onnx_gpu.ir.structure import describe, operator_name, subgraphs

_MAX_REASONS = 20
_MAX_OPERATORS = 40  # for each reason
_MAX_NAME_CHARACTERS = 100


@dataclass(frozen=True)
class Gap:
    """A node that cannot run. Nodes with one `reason` share a line of the refusal."""

    node: ir.Node
    reason: str
    error: type[errors.OnnxGpuError] = errors.NotImplemented


def unsupported_nodes(
    graph: ir.Graph, providers: Sequence[Provider], skipped: Container[ir.Node] = ()
) -> Iterator[Gap]:
    """A control flow node counts only where nothing in its subgraphs is to blame."""
    for node in graph:
        inner = [gap for nested in subgraphs(node) for gap in unsupported_nodes(nested, providers, skipped)]
        yield from inner
        if inner or node in skipped:
            continue
        refusals = {provider.name: provider.supports(node) for provider in providers}
        if all(refusals.values()):
            yield Gap(node, "no provider can run it. " + "; ".join(f"{name}: {why}" for name, why in refusals.items()))


def refusal(gaps: Sequence[Gap]) -> errors.OnnxGpuError:
    """Its class is that of the first gap, which is the one that onnxruntime would stop at."""
    first = gaps[0]
    if len(gaps) == 1:
        return first.error(f"{describe(first.node)}: {first.reason}")
    nodes_by_reason = defaultdict(list)
    for gap in gaps:
        nodes_by_reason[gap.reason].append(gap.node)
    lines = [
        f"{_count_operators(nodes)} (the first is node {_shortened(repr(nodes[0].name))}): {reason}"
        for reason, nodes in nodes_by_reason.items()
    ]
    return first.error("\n  ".join([f"{len(gaps):,} of the model's nodes cannot run:", *_capped(lines, _MAX_REASONS)]))


def _count_operators(nodes: Iterable[ir.Node]) -> str:
    counts = Counter(map(operator_name, nodes)).most_common()
    return ", ".join(_capped([f"{count:,} {_shortened(name)}" for name, count in counts], _MAX_OPERATORS))


def _capped(items: list[str], most: int) -> list[str]:
    return items if len(items) <= most else [*items[:most], f"and {len(items) - most:,} more kinds"]


def _shortened(name: str) -> str:
    return name if len(name) <= _MAX_NAME_CHARACTERS else f"{name[:_MAX_NAME_CHARACTERS]}..."
