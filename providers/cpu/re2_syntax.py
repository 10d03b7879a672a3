"""Compiles a pattern in RE2's syntax, which ONNX uses, with Python's `re`.

It serves only to tell whether a whole text matches: the two choose differently among the matches within a text.
"""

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
_PERL_CLASSES = {"d": "0-9", "s": r"\t\n\f\r ", "w": _POSIX_CLASSES["word"]}
_RENAMED = {r"\z": r"\Z", r"\b": r"(?a:\b)", r"\B": r"(?a:(?!\b))", "(?<": "(?P<", "{,": r"\{,"}
_TOKEN = re.compile(
    r"\\Q.*?(?:\\E|\Z)|\\[pPx]\{[^}]*\}|\\[pP].|\\.|\[(?:\^?+\]?+(?:\[:\^?\w+:\]|\\.|[^]\\])*+\])|\(\?<(?=\w)|\{,|.",
    re.DOTALL,
)
_NAMED_CLASS = re.compile(r"\\[dDsSwW]|\\[pP](?:\{[^}]*\}|.)|\[:\^?\w+:\]")
_CLASS_MEMBER = re.compile(rf"{_NAMED_CLASS.pattern}|\\x\{{[^}}]*\}}|\\.|.", re.DOTALL)
_MULTILINE_FLAG = re.compile(r"\(\?[is]*m")


def compile_re2(pattern: str) -> re.Pattern[str]:
    """As in RE2, `\\d`, `\\s` and `\\w` mean ASCII. Unicode's general categories are known, and its scripts are not."""
    # Python's `$` also matches before a last newline.
    renamed = _RENAMED if _MULTILINE_FLAG.search(pattern) else _RENAMED | {"$": r"\Z"}
    try:
        return re.compile("".join(renamed.get(token) or _translate(token) for token in _TOKEN.findall(pattern)))
    except re.error as error:
        raise ValueError(f"pattern {pattern!r} is not valid: {error}") from error


def _translate(token: str) -> str:
    if token.startswith(r"\Q"):
        return re.escape(token[2:].removesuffix(r"\E"))
    if token.startswith("[") and token != "[":
        return _bracketed_class(token[1:-1])
    return _named_class(token) if _NAMED_CLASS.fullmatch(token) else _code_point(token)


def _code_point(token: str) -> str:
    return re.escape(chr(int(token[3:-1], 16))) if token.startswith(r"\x{") else token


def _bracketed_class(body: str) -> str:
    """Python cannot nest a negated class in another, so each named one becomes an alternative."""
    members = _CLASS_MEMBER.findall(body.removeprefix("^"))
    choices: list[str] = []
    for is_named, run in itertools.groupby(members, lambda member: bool(_NAMED_CLASS.fullmatch(member))):
        if is_named:
            choices += map(_named_class, run)
        else:
            choices.append("[" + "".join(f"\\{each}" if each in "[]^&|~" else _code_point(each) for each in run) + "]")
    either = "|".join(choices)
    return f"(?:(?!{either})(?s:.))" if body.startswith("^") else f"(?>{either})"


def _named_class(token: str) -> str:
    if token.startswith("["):
        name = token[2:-2]
        is_negated, ranges = name.startswith("^"), _POSIX_CLASSES.get(name.removeprefix("^"))
        if ranges is None:
            raise re.error(f"there is no class {token}")
    elif token[1] in "pP":
        name = token[2:].strip("{}")
        is_negated, ranges = (token[1] == "P") != name.startswith("^"), _category_ranges(name.removeprefix("^"))
    else:
        is_negated, ranges = token[1].isupper(), _PERL_CLASSES[token[1].lower()]
    return f"[^{ranges}]" if is_negated else f"[{ranges}]"


@functools.cache
def _category_ranges(name: str) -> str:
    codes = range(sys.maxunicode + 1)
    runs = itertools.groupby(codes, lambda code: unicodedata.category(chr(code)).startswith(name))
    spans = [list(run) for is_member, run in runs if is_member]
    if not spans or len(spans[0]) == len(codes):
        raise ValueError(f"{name!r} is not a general category of Unicode")
    return "".join(f"\\U{span[0]:08x}-\\U{span[-1]:08x}" for span in spans)
