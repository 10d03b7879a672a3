"""Gives the layers that were not lowered their launches, by copying those of a layer that was.

That is right if lowering has settled: the values between layers keep their form, and two layers in a row got the same
launches. `skipped_layers.py` has checked the first, and this checks the second.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import onnx_ir as ir

from onnx_gpu.ir.structure import NodeLabel
from onnx_gpu.providers.cuda.planning.skipped_layers import SkippedLayers
from onnx_gpu.providers.cuda.planning.steps import Refusal, Step
from onnx_gpu.providers.cuda.values.memory import Buffer
from onnx_gpu.providers.cuda.values.recipes import Given

_Record = TypeVar("_Record")


class NotAlike(Exception):
    """More layers must be lowered."""


class Repeater:
    def __init__(self, skipped: SkippedLayers, labels: Mapping[ir.Node, NodeLabel], error_record: Buffer) -> None:
        if not skipped.have_like_constants():
            raise NotAlike
        self._layers = skipped.layers
        self._labels = {labels[node]: labels[following] for node, following in skipped.nodes.items()}
        self._before = {labels[node] for node in skipped.nodes_before}
        self._constants = {id(own): following for own, following in skipped.constants}
        self._buffers = skipped.externals | {error_record: error_record}
        self._renewed: set[Buffer] = set()  # the activations of which each layer has its own

    def steps(self, steps: Sequence[Step]) -> list[Step]:
        start, end = self._second_of_two_layers(steps)
        head, rest = list(steps[:end]), steps[end:]
        of_a_layer = {buffer for step in head if self._is_in_a_layer(step.nodes) for buffer in step.work.writes}
        if any(buffer in of_a_layer and not self._is_known(buffer) for step in rest for buffer in step.work.reads):
            raise NotAlike
        if any(map(self._reads_a_stand_in, head)):
            raise NotAlike
        for _ in range(self._layers):
            head += self._later(tuple(head[start - end :]), 1)
        repeated = [*head, *self._later(tuple(rest), self._layers)]
        if self._leaves_unwritten(repeated) or not self._treats_layers_alike(repeated):
            raise NotAlike
        return repeated

    def refusals(self, refusals: Sequence[Refusal]) -> list[Refusal]:
        """One that was made for two layers in a row holds for the skipped ones too."""
        following = {each: self._later(each, 1) for each in refusals}
        repeated, found = set(following.values()), dict[Refusal, None]()
        for refusal in refusals:
            if following[refusal] in following:
                found[refusal] = None
            elif refusal in repeated:
                found |= dict.fromkeys(self._later(refusal, layers) for layers in range(self._layers + 1))
            else:
                is_late = any(map(self._is_in_the_last_layer, refusal[1]))
                found[self._later(refusal, self._layers) if is_late else refusal] = None
        return list(found)

    def _reads_a_stand_in(self, step: Step) -> bool:
        """Whether work from after the layers, for which a lowered one stood in for the last, has joined the step.

        An epilogue or a rider may move that far forward, and there it would not be given the last layer's buffers.
        """
        is_late = any(label not in self._labels and label not in self._before for label in step.nodes)
        return is_late and self._later(step.work.reads, 1) != step.work.reads

    def _leaves_unwritten(self, steps: Sequence[Step]) -> bool:
        """As they do if some work of each layer joined a launch before them all, which is not copied."""
        written = {buffer for step in steps for buffer in step.work.writes}
        read = {buffer for step in steps for buffer in step.work.reads if buffer.kind == "activation"}
        outputs = {later for own, later in self._buffers.items() if own.kind == "external" and own in written}
        return not written.issuperset(outputs | (read & self._renewed))

    def _treats_layers_alike(self, steps: Sequence[Step]) -> bool:
        """Whether each has as many launches for a node as the next. The first and the last may fuse otherwise.

        The steps that were copied can be a mere part of a layer, since a side branch's may all come in a row.
        """
        launches = Counter(label for step in steps for label in step.nodes)
        inner = self._labels.keys() & self._labels.values()
        return all(launches[label] == launches[self._labels[label]] for label in inner if self._labels[label] in inner)

    def _is_in_a_layer(self, labels: Sequence[NodeLabel]) -> bool:
        return any(label in self._labels for label in labels)

    def _is_in_the_last_layer(self, label: NodeLabel) -> bool:
        return label in self._labels and self._later(label, self._layers) not in self._labels

    def _is_known(self, buffer: Buffer) -> bool:
        return buffer in self._buffers or buffer in self._renewed

    def _second_of_two_layers(self, steps: Sequence[Step]) -> tuple[int, int]:
        for first, step in enumerate(steps):
            nodes = self._later(step.nodes, 1)
            for second in (at for at in range(first + 1, len(steps)) if steps[at].nodes == nodes != step.nodes):
                end = 2 * second - first
                activations = self._matched(tuple(steps[first:second]), tuple(steps[second:end]))
                if activations is not None and not _is_read_across(activations, steps[:second], steps[end:]):
                    self._buffers |= activations
                    self._renewed = {later for own, later in activations.items() if later is not own}
                    return second, end
        raise NotAlike

    def _matched(self, layer: tuple[Step, ...], following: tuple[Step, ...]) -> dict[Buffer, Buffer] | None:
        """Which buffer stands for which, if one layer's steps are the other's."""
        found: dict[Buffer, Buffer] = {}
        for own, later in _side_by_side(layer, following):
            if isinstance(own, Buffer) and isinstance(later, Buffer) and own.kind != "external":
                is_alike = (own.dtype, own.size, self._later(own.recipe, 1)) == (later.dtype, later.size, later.recipe)
                if not (is_alike and own.kind == later.kind and found.setdefault(own, later) is later):
                    return None
            elif self._later(own, 1) != later:
                return None
        return found if len(set(found.values())) == len(found) else None

    def _later(self, record: _Record, layers: int) -> _Record:
        def moved(item: Any) -> Any:
            for _ in range(layers):
                item = self._next(item)
            return item

        return _rebuilt(record, moved, {})

    def _next(self, item: Buffer | NodeLabel | Given) -> Buffer | NodeLabel | Given:
        if isinstance(item, NodeLabel):
            return self._labels.get(item, item)
        if isinstance(item, Given):
            return self._constants.get(id(item), item)
        if item not in self._buffers:
            recipe = self._later(item.recipe, 1)
            if recipe is item.recipe and (recipe or item not in self._renewed):
                return item
            self._buffers[item] = dataclasses.replace(item, recipe=recipe)
            self._renewed.add(self._buffers[item])
        return self._buffers[item]


def _is_read_across(counterparts: Mapping[Buffer, Buffer], before: Sequence[Step], after: Sequence[Step]) -> bool:
    """Whether a buffer with a counterpart outlives the next layer, as the first layer's input does under a long skip.

    Its late reader wants that very buffer, and would be given a later layer's.
    """
    moving = {each for step in before for each in step.work.writes if counterparts.get(each, each) is not each}
    return any(not moving.isdisjoint(step.work.reads) for step in after)


def _parts(record: Any) -> Sequence[Any]:
    """Of a tuple or a dataclass. Nothing else in a plan can hold a buffer or a label."""
    if isinstance(record, Buffer | NodeLabel | Given):
        return ()
    if isinstance(record, tuple):
        return record
    return (
        [getattr(record, each.name) for each in dataclasses.fields(record)] if dataclasses.is_dataclass(record) else ()
    )


def _side_by_side(first: Any, second: Any) -> Iterator[tuple[Any, Any]]:
    """The innermost parts of two records, or the whole of two that differ in form."""
    own, other = _parts(first), _parts(second)
    if own and type(first) is type(second) and len(own) == len(other):
        for pair in zip(own, other, strict=True):
            yield from _side_by_side(*pair)
    else:
        yield first, second


def _rebuilt(record: _Record, change: Callable[[Any], Any], done: dict[int, Any]) -> _Record:
    """With each buffer, label and constant changed. What occurs twice is rebuilt once."""
    if id(record) not in done:
        kind: Any = type(record)
        parts = _parts(record)
        changed = [_rebuilt(part, change, done) for part in parts]
        if kind in (Buffer, NodeLabel, Given):
            done[id(record)] = change(record)
        elif all(new is old for new, old in zip(changed, parts, strict=True)):
            done[id(record)] = record
        else:
            done[id(record)] = tuple(changed) if kind is tuple else kind(*changed)
    result: _Record = done[id(record)]
    return result
