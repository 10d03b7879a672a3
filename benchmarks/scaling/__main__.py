"""`python -m benchmarks.scaling [GRAPH...]`. CUDA is emulated without arithmetic, so only the host's work is timed."""

import json
import subprocess
import sys

from benchmarks.processes import REPOSITORY, python_module
from benchmarks.results import format_table, results_path, save_json, verdict
from benchmarks.scaling.graphs import GRAPHS

_FEW, _MANY = 5_000, 50_000
_FIGURES = {"load_s": "load (s)", "first_run_s": "first run (s)", "added_mb": "added memory (MB)"}
_MAX_GROWTH = 2 * _MANY / _FEW  # of load and first run together; caches and the garbage collector take their share


def main(graphs: list[str]) -> int:
    rows, records = [["graph", "provider", *_FIGURES.values(), "growth", ""]], []
    for graph in graphs or GRAPHS:
        for provider in "CPU", "CUDA":
            few, many = (_measure(graph, provider, count) for count in (_FEW, _MANY))
            growth = (many["load_s"] + many["first_run_s"]) / (few["load_s"] + few["first_run_s"])
            cells = [f"{few[name]:.2f} -> {many[name]:.2f}" for name in _FIGURES]
            rows.append([graph, provider, *cells, f"{growth:.1f}", verdict(growth <= _MAX_GROWTH)])
            records.append({"graph": graph, "provider": provider, str(_FEW): few, str(_MANY): many})
    print(f"{_FEW:,} -> {_MANY:,} nodes\n{format_table(rows)}")
    save_json(results_path("scaling.json"), records)
    return int(any(row[-1] == "missed" for row in rows))


def _measure(graph: str, provider: str, count: int) -> dict[str, float]:
    command = python_module("benchmarks.scaling.worker", graph, provider, count)
    figures: dict[str, float] = json.loads(subprocess.check_output(command, cwd=REPOSITORY))
    return figures


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
