"""Compiles a pattern in RE2's syntax, which ONNX uses, with Python's `re`."""

import functools
import itertools
import re
import sys
import unicodedata

_POSIX_CLASSES = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "ascii": r"\x00-\x7f",
    "blank": r"\t ",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r"\t\n\v\f\r ",
    "upper": "A-Z",
    "word": "0-9A-Za-z_",
    "xdigit": "0-9A-Fa-f",
}
_RENAMED = {r"\z": r"\Z", "(?<": "(?P<"}
_TOKEN = re.compile(r"\\Q.*?(?:\\E|\Z)|\\[pPx]\{[^}]*\}|\\[pP].|\\.|\[:\w+:\]|\[\^?\]?|\(\?<(?=\w)|.", re.DOTALL)


def compile_re2(pattern: str) -> re.Pattern[str]:
    """As in RE2, `\\d`, `\\s` and `\\w` mean ASCII. Unicode's general categories are known, and its scripts are not."""
    parts, in_class = [], False
    for token in _TOKEN.findall(pattern):
        parts.append(_translate(token, in_class))
        is_posix = in_class and token.startswith("[:")
        closes = in_class and not is_posix and token[0] in "[]" and token.endswith("]")
        in_class = not closes and (in_class or (token[0] == "[" and not token.startswith("[:")))
    try:
        return re.compile("".join(parts), re.ASCII)
    except re.error as error:
        raise ValueError(f"pattern {pattern!r} is not valid: {error}") from error


def _translate(token: str, in_class: bool) -> str:
    if token.startswith(r"\Q"):
        return re.escape(token[2:].removesuffix(r"\E"))
    if token.startswith(r"\x{"):
        return re.escape(chr(int(token[3:-1], 16)))
    if token.startswith((r"\p", r"\P")):
        name = token[2:].strip("{}")
        ranges = _category_ranges(name.removeprefix("^"), (token[1] == "P") != name.startswith("^"))
        return ranges if in_class else f"[{ranges}]"
    if in_class and token.startswith("["):
        return _POSIX_CLASSES.get(token[2:-2]) or f"\\{token}"
    return token if in_class else _RENAMED.get(token, token)


@functools.cache
def _category_ranges(name: str, negated: bool) -> str:
    codes = range(sys.maxunicode + 1)
    runs = itertools.groupby(codes, lambda code: unicodedata.category(chr(code)).startswith(name))
    spans = [list(run) for is_member, run in runs if is_member != negated]
    if not spans or len(spans[0]) == len(codes):
        raise ValueError(f"{name!r} is not a general category of Unicode")
    return "".join(f"\\U{span[0]:08x}-\\U{span[-1]:08x}" for span in spans)
