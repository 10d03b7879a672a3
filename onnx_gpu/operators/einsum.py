"""Reads an Einsum equation."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from onnx_gpu.operators.shapes import same_size
from onnx_gpu.operators.sizes import Shape, Size

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")

_Label = str | int  # a letter, or an axis of the ellipsis, counted from its end


class EinsumTerms(NamedTuple):
    """Each axis as an index into `sizes`, with the ellipsis spelt out. An input's axis of size 1 broadcasts."""

    inputs: tuple[tuple[int, ...], ...]
    output: tuple[int, ...]
    sizes: Shape


def parse_einsum(equation: str, shapes: Sequence[Sequence[Size]]) -> EinsumTerms:
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    if len(texts) != len(shapes):
        raise ValueError(f"equation {equation!r} has {len(texts)} terms for {len(shapes)} inputs")
    inputs = [_input_labels(text, len(shape)) for text, shape in zip(texts, shapes, strict=True)]
    sizes = _label_sizes(inputs, shapes)
    broadcast: list[_Label] = [*sorted(label for label in sizes if isinstance(label, int))]
    if arrow:
        before, has_ellipsis, after = _split_term(right)
        output = [*before, *(broadcast if has_ellipsis else ()), *after]
        if len(set(output)) != len(output) or not set(output) <= sizes.keys():
            raise ValueError(f"the output of equation {equation!r} repeats a letter, or has one that no input has")
    else:
        output = [*broadcast, *sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1)]
    number = list(sizes).index
    return EinsumTerms(
        tuple(tuple(map(number, labels)) for labels in inputs), tuple(map(number, output)), tuple(sizes.values())
    )


def _split_term(text: str) -> tuple[str, bool, str]:
    match = _TERM.fullmatch(text)
    if match is None:
        raise ValueError(f"term {text!r} must be letters, with at most one ellipsis")
    return match[1], bool(match[2]), match[3]


def _input_labels(text: str, rank: int) -> list[_Label]:
    before, has_ellipsis, after = _split_term(text)
    unnamed = rank - len(before) - len(after)
    if unnamed < 0 or (unnamed and not has_ellipsis):
        raise ValueError(f"term {text!r} does not fit an input of rank {rank}")
    return [*before, *range(-unnamed, 0), *after]


def _label_sizes(inputs: Sequence[Sequence[_Label]], shapes: Sequence[Sequence[Size]]) -> dict[_Label, Size]:
    sizes: dict[_Label, Size] = {}
    for labels, shape in zip(inputs, shapes, strict=True):
        for label, size in zip(labels, shape, strict=True):
            what = f"the sizes of {label!r}" if isinstance(label, str) else "the sizes under the ellipsis"
            same_size(shape[labels.index(label)], size, what)  # a diagonal does not broadcast
            if label not in sizes or sizes[label] == 1:
                sizes[label] = size
            elif size != 1:
                sizes[label] = same_size(sizes[label], size, what)
    return sizes
