"""Gives each node to the first provider that supports it, and groups the nodes into as few parts as it can."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_gpu.execution.provider import Part, Provider
from onnx_gpu.graph.refusal import refusal, unsupported_nodes
from onnx_gpu.ir.structure import constant_of, values_read


@dataclass(frozen=True)
class Placement:
    provider: Provider
    refusals: Mapping[str, str]  # why each provider before it in the user's order said no


def place_nodes(graph: ir.Graph, providers: Sequence[Provider]) -> dict[ir.Node, Placement]:
    placements = {node: placement for node in graph if (placement := _place(node, providers))}
    if len(placements) < len(graph):
        raise refusal(list(unsupported_nodes(graph, providers)))
    return placements


def _place(node: ir.Node, providers: Sequence[Provider]) -> Placement | None:
    refusals: dict[str, str] = {}
    for provider in providers:
        reason = provider.supports(node)
        if reason is None:
            return Placement(provider, refusals)
        refusals[provider.name] = reason
    return None


def partition(graph: ir.Graph, placements: Mapping[ir.Node, Placement]) -> list[tuple[Provider, Part]]:
    """The parts in an order that they can run in."""
    providers = list(dict.fromkeys(placement.provider for placement in placements.values()))
    schedules = (_take_turns(placements, providers[first:] + providers[:first]) for first in range(len(providers)))
    groups = min(schedules, key=len, default=[])
    parts = make_parts(groups, graph.outputs)
    return [(placements[part.nodes[0]].provider, part) for part in parts]


def _take_turns(placements: Mapping[ir.Node, Placement], providers: Sequence[Provider]) -> list[list[ir.Node]]:
    """In its turn a provider takes every node that it can reach, which for two providers gives the fewest turns."""
    nodes = list(placements)
    waiting_for: dict[int, int] = {}
    dependants: dict[ir.Node, list[int]] = defaultdict(list)
    ready: dict[Provider, list[int]] = {provider: [] for provider in providers}
    for position, node in enumerate(nodes):
        producers = {producer for value in values_read(node) if (producer := value.producer()) is not None}
        waiting_for[position] = len(producers)
        for producer in producers:
            dependants[producer].append(position)
        if not producers:
            ready[placements[node].provider].append(position)
    groups = []
    while any(ready.values()):
        for queue in ready.values():
            group = []
            while queue:
                group.append(nodes[heapq.heappop(queue)])  # in the model's order, which keeps lifetimes short
                for position in dependants[group[-1]]:
                    waiting_for[position] -= 1
                    if waiting_for[position] == 0:
                        heapq.heappush(ready[placements[nodes[position]].provider], position)
            if group:
                groups.append(group)
    return groups


def make_parts(groups: Sequence[Collection[ir.Node]], results: Iterable[ir.Value]) -> list[Part]:
    """Find what each group of nodes takes from earlier ones, and what later ones or the caller take from it."""
    wanted = set(results)
    parts = []
    for nodes in reversed(groups):
        produced = dict.fromkeys(value for node in nodes for value in node.outputs)
        read = dict.fromkeys(value for node in nodes for value in values_read(node))
        inputs = tuple(value for value in read if value not in produced and constant_of(value) is None)
        parts.append(Part(tuple(nodes), inputs, tuple(value for value in produced if value in wanted)))
        wanted.update(inputs)
    return parts[::-1]
