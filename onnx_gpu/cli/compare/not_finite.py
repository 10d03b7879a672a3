"""Finds the node at which NaN or an infinity arises, among the values of a run that exposed them all."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnx_gpu.cli.compare.differences import count_not_finite
from onnx_gpu.cli.compare.variants import Node


@dataclass
class NotFinite:
    name: str
    op_type: str
    output: str
    values: int  # how many of that output are NaN or infinite
    in_reference: int
    is_inherited: bool  # from the feed or a constant


def first_not_finite(
    nodes: Sequence[Node],
    outputs: Collection[str],
    feed: Mapping[str, Any],
    got: Mapping[str, Any],
    expected: Mapping[str, Any],
) -> NotFinite | None:
    """The first source of such values in the outputs. Failing that, the first node with more than the reference has.

    The mask of an attention holds infinities on purpose, so one that the model spells out is the last to be blamed.
    """
    mine, theirs = ({name: count_not_finite(value) for name, value in run.items()} for run in (got, expected))

    def blame(node: Node, output: str) -> NotFinite:
        is_inherited = node.has_not_finite_constant or any(count_not_finite(feed.get(name)) for name in node.reads)
        return NotFinite(node.name, node.op_type, output, mine[output], theirs[output], is_inherited)

    for counts in mine, theirs:
        if sources := [blame(*each) for each in _sources(nodes, outputs, counts)]:
            return min(sources, key=lambda each: (each.values == each.in_reference, each.is_inherited))
    # A division or a ReLU can make a finite, wrong value of an infinity.
    surplus = (blame(node, name) for node in nodes for name in node.outputs if mine.get(name, 0) > theirs.get(name, 0))
    return next(surplus, None)


def _sources(nodes: Sequence[Node], outputs: Collection[str], counts: Mapping[str, int]) -> list[tuple[Node, str]]:
    """In running order, the nodes from which an unbroken chain of values that are not finite leads to an output."""
    chain, sources = {name for name in outputs if counts.get(name)}, []
    for node in reversed(nodes):
        if output := next((name for name in node.outputs if name in chain), None):
            if inputs := [name for name in node.reads if counts.get(name)]:
                chain.update(inputs)
            else:
                sources.append((node, output))
    return sources[::-1]
