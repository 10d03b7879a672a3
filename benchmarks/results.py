"""Where results go: a JSON file that is whole at every moment, and a short table."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.processes import REPOSITORY

_LONGEST_CELL = 110


def verdict(is_met: bool) -> str:
    return "met" if is_met else "missed"


def results_path(name: str) -> Path:
    folder = Path(os.environ.get("OUT") or REPOSITORY / "results").absolute()
    folder.mkdir(parents=True, exist_ok=True)
    return folder / name


def save_json(path: Path, content: Any) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(content, indent=1) + "\n")
    partial.replace(path)


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Each cell is cut to the start of its first line; the JSON has the rest."""
    cells = [[cell.partition("\n")[0][:_LONGEST_CELL] for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
