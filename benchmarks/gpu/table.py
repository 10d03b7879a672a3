"""The table that ends a run."""

from collections.abc import Mapping

from benchmarks.gpu.worker import EXPORTED
from benchmarks.processes import Outcome
from benchmarks.results import format_table

# Heading, key and format. A column that no step has a value for is left out.
_FIGURES = [
    ("median ms", "median_ms", ".3f"),
    ("p10", "p10_ms", ".3f"),
    ("p90", "p90_ms", ".3f"),
    ("/ onnx_gpu", "times_onnx_gpu", ".2f"),
    ("error", "relative_error", ".1e"),
]


def format_rows(rows: Mapping[str, Mapping[str, Outcome]]) -> str:
    steps = [
        (row, step, outcome)
        for row, outcomes in rows.items()
        for step, outcome in outcomes.items()
        if outcome["status"] != EXPORTED
    ]
    figures = [figure for figure in _FIGURES if any(figure[1] in outcome for _, _, outcome in steps)]
    lines = [["row", "runtime", "status", *(heading for heading, _, _ in figures), ""]]
    for row, step, outcome in steps:
        cells = [format(outcome[key], style) if key in outcome else "" for _, key, style in figures]
        lines.append([row, step, outcome["status"], *cells, outcome.get("detail", "")])
    return format_table(lines)
