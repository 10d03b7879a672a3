"""The outcome of a comparison. docs/command-line.md lists the JSON's keys."""

from collections.abc import Iterator
from dataclasses import dataclass

from onnx_gpu.cli.compare.differences import Difference
from onnx_gpu.cli.compare.not_finite import NotFinite
from onnx_gpu.cli.compare.search import FirstNode
from onnx_gpu.cli.report import print_conditions
from onnx_gpu.tools import terminal

_NODES_NAMED = 6


@dataclass
class Comparison:
    agrees: bool
    provider: str
    reference: str
    options: dict[str, str]
    unavailable_providers: dict[str, str]
    random_inputs: dict[str, list[int]]
    outputs: list[Difference]
    first_node: FirstNode | None = None
    first_not_finite: NotFinite | None = None
    search_failure: str | None = None


def print_comparison(report: Comparison) -> None:
    options = ", ".join(f"{name}={value}" for name, value in report.options.items())
    verdict = "agrees with" if report.agrees else "differs from"
    terminal.say(f"{report.provider}{f' ({options})' if options else ''} {verdict} {report.reference}.")
    print_conditions(report.unavailable_providers, report.random_inputs)
    terminal.say("")
    terminal.print_table(["output", "result", "largest error", "rtol", "atol"], map(_row, report.outputs))
    for output in report.outputs:
        if output.not_finite or output.not_finite_in_reference:
            terminal.say(_tally(output.name, output.not_finite, output.not_finite_in_reference))
    if source := report.first_not_finite:
        terminal.say("")
        terminal.say(f"The first node that is not finite is {source.name!r} ({source.op_type}).")
        terminal.say(_tally(source.output, source.values, source.in_reference))
        if source.is_inherited:
            terminal.say("It reads such values from an input or a constant of the model.")
    if report.first_node:
        terminal.say("")
        for line in _account_of(report.first_node):
            terminal.say(line)
    if report.search_failure:
        terminal.say("")
        terminal.say(f"The search for a node failed: {report.search_failure}")


def _tally(name: str, count: int, in_reference: int) -> str:
    return f"{name!r}: {count:,} values are NaN or infinite, and {in_reference:,} in the reference."


def _row(output: Difference) -> list[str]:
    numbers = ("" if each is None else f"{each:.3g}" for each in (output.max_error, output.rtol, output.atol))
    return [output.name, "agrees" if output.agrees else _extent(output), *numbers]


def _extent(found: Difference) -> str:
    return found.mismatch or f"{found.wrong_elements:,} of {found.elements:,} values differ"


def _account_of(node: FirstNode) -> Iterator[str]:
    named = f"node {node.name!r} ({node.op_type})"
    if node.vanishes_when_exposed:
        yield "The difference vanishes when every inner value is an output, which undoes fusions and graph passes."
        yield f"Cut short, the model differs if it ends at {named}, and agrees if it ends just before."
    else:
        yield f"With every inner value as an output, the first to differ comes from {named}."
    found, worst = node.difference, node.difference.worst
    example = f"; at {worst['index']} it is {worst['got']!r}, and {worst['expected']!r} was expected" if worst else ""
    yield f"{found.name!r}: {_extent(found)}{example}."
    if node.fused_with:
        more = f" and {len(node.fused_with) - _NODES_NAMED} more" if node.fused_with[_NODES_NAMED:] else ""
        yield f"It shares a launch with {', '.join(node.fused_with[-_NODES_NAMED:])}{more}."
    if node.op_type.startswith(("Random", "Bernoulli", "Multinomial")):
        yield "It draws random numbers, and no two providers draw the same."
    elif node.differs_alone:
        yield "It also differs when run by itself on the reference's inputs, so the cause is in this node."
    elif node.differs_alone is not None:
        cause = "how it is fused or folded" if node.vanishes_when_exposed else "smaller differences in its inputs"
        yield f"By itself on the reference's inputs it agrees, so the likely cause is {cause}."
