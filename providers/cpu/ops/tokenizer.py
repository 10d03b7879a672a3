"""com.microsoft's Tokenizer. It takes the longest match, as RE2 can and Python's `re` cannot.

Positions count bytes of UTF-8, as RE2's do.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_gpu import errors
from onnx_gpu.ir.types import STRING
from onnx_gpu.operators.contrib import MICROSOFT
from onnx_gpu.operators.inputs import listed
from onnx_gpu.providers.cpu.arrays import Array
from onnx_gpu.providers.cpu.registry import operators
from onnx_gpu.providers.cpu.specialization import prepared

_START_OF_TEXT, _END_OF_TEXT = "\x02", "\x03"


@operators.register("Tokenizer", domain=MICROSOFT)
def tokenizer(
    x: Array,
    *,
    node: ir.Node,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[str] = (),
    tokenexp: str = "",
) -> Array:
    if x.ndim not in (1, 2) or mincharnum < 1 or not (separators or tokenexp):
        raise ValueError("it takes an input of rank 1 or 2, a mincharnum from 1, and separators or a tokenexp")
    tokenize = prepared(node, lambda: _choose_rule(separators, tokenexp, mincharnum))
    if x.size == 0:  # onnxruntime then adds no axis
        return np.empty((*x.shape[:-1], 0), STRING)
    try:
        rows = [tokenize(text.encode()) for text in listed(x)]
    except (UnicodeEncodeError, UnicodeDecodeError) as error:
        raise ValueError(f"a text or a token is not valid UTF-8: {error.reason}") from None
    if mark and any(rows):
        rows = [[_START_OF_TEXT, *row, _END_OF_TEXT] for row in rows]
    width = max(map(len, rows))
    return np.array([row + [pad_value] * (width - len(row)) for row in rows], STRING).reshape(*x.shape, width)


def _choose_rule(separators: Sequence[str], tokenexp: str, shortest: int) -> Callable[[bytes], list[str]]:
    if list(separators) == [""] or (not separators and tokenexp == "."):
        if shortest > 1:
            raise ValueError("each token is one character, so mincharnum must be 1")
        return lambda text: list(text.decode())
    if separators:
        return functools.partial(_split, list(map(_compile, separators)), shortest)
    return functools.partial(_find_all, _compile(tokenexp), shortest)


def _compile(pattern: str) -> Any:
    try:
        import re2  # here, so that a checkout without it runs every other operator
    except ImportError:
        raise errors.NotImplemented("Tokenizer needs RE2: pip install google-re2") from None
    options = re2.Options()
    options.longest_match, options.never_capture, options.log_errors = True, True, False
    try:
        return re2.compile(pattern.encode(errors="surrogateescape"), options)
    except re2.error as error:
        raise ValueError(f"pattern {pattern!r} is not valid: {error.args[0].decode(errors='replace')}") from None


def _find_all(expression: Any, shortest: int, text: bytes) -> list[str]:
    """A match that is too short uses up only its first character, so a token may start within it."""
    tokens, position = [], 0
    while position < len(text) and (match := expression.search(text, position)):
        if len(token := match.group().decode()) >= shortest:
            tokens.append(token)
            position = match.end()
        else:
            position = _next_character(text, match.start())
    return tokens


def _split(separators: Sequence[Any], shortest: int, text: bytes) -> list[str]:
    pieces = [text]
    for separator in separators:
        pieces = [part for piece in pieces for part in _between(separator, piece) if len(part.decode()) >= shortest]
    return [piece.decode() for piece in pieces]


def _between(separator: Any, text: bytes) -> Iterator[bytes]:
    """As in onnxruntime, a separator of no characters takes the next one with it."""
    position = 0
    while position < len(text) and (match := separator.search(text, position)):
        start, end = match.span()
        yield text[position:start]
        position = end if end > start else _next_character(text, start)
    yield text[position:]


def _next_character(text: bytes, position: int) -> int:
    position += 1
    while position < len(text) and text[position] & 0xC0 == 0x80:  # a continuation byte
        position += 1
    return position
