"""The cases that a provider is known to fail, in expected_failures/PROVIDER-ONNX_VERSION.txt.

Each line is `case | failure | reason`, and the failure is one of these:

    Mismatch: at most 6 values, by at most 3.1e-08
    InvalidGraph: a part of the message
"""

import decimal
import re
from pathlib import Path
from typing import NamedTuple

import onnx
import pytest

from tests.conformance.case import Mismatch
from tests.support import CPU, CUDA

PROVIDERS = {"cpu": CPU, "cuda": CUDA}

_FOLDER = Path(__file__).parent / "expected_failures"
_MISMATCH = re.compile(r"Mismatch: at most (\d+) values, by at most (\S+)")
_EXCEPTION = re.compile(r"(?!Mismatch:)(\w+): (.+)")
_LONGEST_QUOTE = 200


class Expected(NamedTuple):
    failure: str
    reason: str

    def matches(self, error: Exception) -> bool:
        if bounds := _MISMATCH.fullmatch(self.failure):
            count, largest_error = int(bounds[1]), float(bounds[2])
            return isinstance(error, Mismatch) and error.count <= count and error.largest_error <= largest_error
        name, quote = _EXCEPTION.fullmatch(self.failure).groups()
        return type(error).__name__ == name and quote in str(error)


def hold_to(expected: Expected | None, run) -> None:
    """The test passes, or fails as expected. It is red if it fails in another way, or passes though it is listed."""
    try:
        run()
    except Exception as error:
        if expected and expected.matches(error):
            pytest.xfail(expected.reason)
        if expected:
            error.add_note(f"The list expects another failure: {expected.failure}")
        raise
    if expected:
        pytest.fail("it passes now; drop its line with `python -m tests.conformance prune`")


def describe(error: Exception) -> str:
    """A failure that this error matches."""
    if isinstance(error, Mismatch):
        bound = decimal.Context(2, decimal.ROUND_CEILING).create_decimal(error.largest_error)
        return f"Mismatch: at most {error.count} values, by at most {float(bound):g}"
    last_line = getattr(error, "reason", str(error)).strip().rpartition("\n")[2]
    return f"{type(error).__name__}: {last_line.rpartition('|')[2][-_LONGEST_QUOTE:].strip()}"


def exact_path(provider: str, onnx_version: str = onnx.__version__, folder: Path = _FOLDER) -> Path:
    major, minor = _release(onnx_version)
    return folder / f"{provider}-{major}.{minor}.txt"


def nearest_path(provider: str, onnx_version: str = onnx.__version__, folder: Path = _FOLDER) -> Path | None:
    """The list for this release of onnx, or else for the nearest that has one."""
    major, minor = _release(onnx_version)

    def distance(path: Path) -> tuple[int, int]:
        its_major, its_minor = _release(path.stem.partition("-")[2])
        return abs(its_major - major), abs(its_minor - minor)

    return min(sorted(folder.glob(f"{provider}-*.txt"), reverse=True), key=distance, default=None)


def read_expected(path: Path | None) -> dict[str, Expected]:
    listed = {}
    for line in path.read_text().splitlines() if path else ():
        if name := listed_name(line):
            _, failure, reason, *_ = (field.strip() for field in f"{line}||".split("|"))
            if name in listed or not reason or not (_MISMATCH.fullmatch(failure) or _EXCEPTION.fullmatch(failure)):
                raise ValueError(f"{path} must list {name} once, with its failure and a reason")
            listed[name] = Expected(failure, reason)
    return listed


def listed_name(line: str) -> str | None:
    """None for a comment or an empty line."""
    words = line.split()
    return words[0] if words and not words[0].startswith("#") else None


def _release(version: str) -> tuple[int, int]:
    major, minor = version.split(".")[:2]
    return int(major), int(minor)
