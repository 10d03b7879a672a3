"""Printing. A model's names and strings are someone else's text, so nothing in them may act on the terminal."""

import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

_WIDTH_WHEN_PIPED = 10_000  # so that a row stays one line, for grep


def printable(text: str) -> str:
    """The text with control characters, line breaks and direction overrides spelt as Python's escapes."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def say(line: str) -> None:
    print(printable(line))


def complain(severity: str, message: str) -> None:
    print(f"{severity}: " + "\n  ".join(map(printable, message.split("\n"))), file=sys.stderr)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))  # rich finds no markup in a `Text`
    Console(width=None if sys.stdout.isatty() else _WIDTH_WHEN_PIPED).print(table)
