"""Finds the first node at which two runtimes part, and the first that is not finite.

Making every value an output shows them all at once, but it also undoes the fusions and passes that a fault may be in.
If the difference then vanishes, the model is instead cut short at one node after another, which keeps all that comes
before the cut as it was.
"""

import bisect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx_gpu.cli.arguments import ONNXRUNTIME
from onnx_gpu.cli.compare.differences import Difference, Tolerances, difference
from onnx_gpu.cli.compare.not_finite import NotFinite, first_not_finite
from onnx_gpu.cli.compare.runtimes import Runtime
from onnx_gpu.cli.compare.variants import Node, Variants
from onnx_gpu.errors import Fail, OnnxGpuError
from onnx_gpu.tools.terminal import ShowProgress


@dataclass
class FirstNode:
    name: str
    op_type: str
    difference: Difference
    vanishes_when_exposed: bool
    differs_alone: bool | None  # on the reference's inputs; None if that could not be tried
    fused_with: list[str]  # in the run that showed the difference


class Search:
    def __init__(
        self, variants: Variants, tested: Runtime, reference: Runtime, feed: Mapping[str, Any], tolerances: Tolerances
    ) -> None:
        self._variants, self._tested, self._reference = variants, tested, reference
        self._feed, self._tolerances = feed, tolerances
        self._got: dict[str, Any] = {}
        self._expected: dict[str, Any] = {}

    def expose(self, outputs: Sequence[str], show: ShowProgress) -> None:
        """Runs both sides with every value behind these as an output. The two searches follow it."""
        nodes = self._variants.nodes_behind(outputs)
        names = [name for node in nodes for name in node.outputs if self._can_expose(name)]
        if not names:
            raise Fail("no node computes those outputs")
        show("Running with every value as an output", None)
        exposed = self._variants.with_outputs(names)
        self._expected = self._reference.run(exposed, self._feed, names)
        self._got = self._tested.run(exposed, self._feed, names)

    def first_not_finite(self, outputs: Sequence[Difference], show: ShowProgress) -> NotFinite | None:
        nodes = self._variants.nodes_behind([each.name for each in outputs])
        spoilt = [each.name for each in outputs if each.not_finite or each.not_finite_in_reference]
        source = first_not_finite(nodes, spoilt, self._feed, self._got, self._expected)
        if source or not any(each.not_finite for each in outputs):
            return source
        node, found, _ = self._bisect(nodes, spoilt, show, lambda each: each.not_finite > each.not_finite_in_reference)
        return NotFinite(node.name, node.op_type, found.name, found.not_finite, found.not_finite_in_reference, False)

    def first_node(self, wrong_outputs: Sequence[str], show: ShowProgress) -> FirstNode:
        nodes = self._variants.nodes_behind(wrong_outputs)
        if not nodes:
            raise Fail("no node computes the outputs that differ")
        wrong = self._wrong_in({name: self._got[name] for node in nodes for name in node.outputs if name in self._got})
        vanishes = not wrong.keys() & set(wrong_outputs)
        if vanishes:
            node, found, launches = self._bisect(nodes, wrong_outputs, show)
        else:
            found, launches = next(iter(wrong.values())), self._tested.launches
            node = next(node for node in nodes if found.name in node.outputs)
        fused = dict.fromkeys(name for launch in launches if node.name in launch for name in launch)
        show("Running that node by itself", None)
        others = [name for name in fused if name != node.name]
        return FirstNode(node.name, node.op_type, found, vanishes, self._differs_alone(node), others)

    def _can_expose(self, name: str) -> bool:
        return self._reference.name != ONNXRUNTIME or self._variants.has_numpy_type(name)

    def _wrong_among(self, names: Sequence[str]) -> dict[str, Difference]:
        """With just these values as the model's outputs."""
        return self._wrong_in(self._tested.run(self._variants.with_outputs(names), self._feed, names) if names else {})

    def _wrong_in(self, got: Mapping[str, Any]) -> dict[str, Difference]:
        found = (difference(name, value, self._expected[name], self._tolerances) for name, value in got.items())
        return {each.name: each for each in found if not each.agrees}

    def _bisect(
        self,
        nodes: Sequence[Node],
        outputs: Sequence[str],
        show: ShowProgress,
        counts: Callable[[Difference], bool] = lambda each: True,
    ) -> tuple[Node, Difference, list[list[str]]]:
        """A node such that the model differs if it ends there, and agrees if it ends just before.

        `counts` tells the differences that matter.
        """
        tried: dict[int, tuple[dict[str, Difference], list[list[str]]]] = {}

        def differs_up_to(last: int) -> bool:
            show("Cutting the model short", len(tried) / len(nodes).bit_length())
            read_later = {*outputs, *(name for node in nodes[last + 1 :] for name in node.reads)}
            live = [name for node in nodes[: last + 1] for name in node.outputs if name in read_later]
            wrong = self._wrong_among(list(filter(self._can_expose, live)))
            tried[last] = {name: each for name, each in wrong.items() if counts(each)}, self._tested.launches
            return bool(tried[last][0])

        position = bisect.bisect_left(range(len(nodes)), True, key=differs_up_to)
        if position == len(nodes):
            raise Fail("the difference does not recur, either with inner values exposed or with only those outputs")
        wrong, launches = tried[position]
        return nodes[position], list(wrong.values())[-1], launches

    def _differs_alone(self, node: Node) -> bool | None:
        known = {**self._feed, **self._expected}
        defaults = {argument.name for argument in self._variants.overridable} - known.keys()
        inputs: dict[str, Any] = {name: known.get(name) for name in node.reads if name not in defaults}
        if not all(isinstance(each, np.ndarray) for each in inputs.values()):
            return None
        try:
            got = self._tested.run(self._variants.of_one_node(node, inputs), inputs, node.outputs)
        except OnnxGpuError:
            return None
        names = filter(self._can_expose, node.outputs)
        return not all(difference(name, got[name], self._expected[name], self._tolerances).agrees for name in names)
