"""`python -m benchmarks.cpu [ROW...]`. It exits with 1 unless every row gave the right outputs and was measured."""

import argparse
import importlib.metadata
import os
import platform
import sys
import tempfile
from pathlib import Path

import threadpoolctl

from benchmarks.cpu.targets import TARGETS, Rounds, Row, first_failure, format_rows
from benchmarks.cpu.worker import BASELINE, OURS
from benchmarks.processes import Outcome, collect_outcome, python_module, stop_children_on_interrupt
from benchmarks.results import results_path, save_json

_TIMED = f"Time against {BASELINE}: the least over the rounds of each round's median."
_LIMIT_S = 120


def main() -> int:
    parser = _parser()
    arguments = parser.parse_args()
    if unknown := [row for row in arguments.rows if row not in TARGETS]:
        parser.error(f"there is no row {unknown[0]!r}; the rows are {', '.join(TARGETS)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    path, machine = results_path("cpu-bench.json"), _describe_machine()
    rows: dict[Row, Rounds] = {}
    for row in (Row(name, threads) for name in arguments.rows or TARGETS for threads in (0, 1)):
        rows[row] = _run_row(row, arguments.rounds, arguments.seconds)
        listed = [each._asdict() | {"rounds": rounds} for each, rounds in rows.items()]
        save_json(path, {"machine": machine, "timed": _TIMED, "rows": listed})
        print(f"{row.name}, threads {row.threads or 'default'}: {first_failure(rows[row]) or 'measured'}", flush=True)

    print(f"\n{_TIMED} Details: {path}")
    print(format_rows(rows))
    return 1 if any(map(first_failure, rows.values())) else 0


def _run_row(row: Row, count: int, seconds: float) -> Rounds:
    """The runtimes take turns, so that a busy spell falls on both."""
    rounds: dict[str, list[Outcome]] = {BASELINE: [], OURS: []}
    with tempfile.TemporaryDirectory() as folder:
        for runtime in [BASELINE, OURS] * count:
            command = python_module("benchmarks.cpu.worker", runtime, *row, Path(folder, "expected.npz"), seconds)
            rounds[runtime].append(collect_outcome(command, _LIMIT_S + seconds))
            if first_failure(rounds):
                break
    return rounds


def _describe_machine() -> Outcome:
    installed = {(each.name or "").lower(): each.version for each in importlib.metadata.distributions()}
    return {
        "platform": platform.platform(),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "packages": {name: installed.get(name) for name in ("numpy", BASELINE)},
        "blas": [
            {key: library.get(key) for key in ("internal_api", "version", "architecture")}
            for library in threadpoolctl.threadpool_info()
        ],
    }


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.cpu", description=f"Time the CPU provider and {BASELINE}.")
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"one of {', '.join(TARGETS)} (default: all)")
    parser.add_argument("--rounds", type=int, default=5, help="processes for each runtime (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=1, help="of timed runs in each (default: %(default)s)")
    return parser


if __name__ == "__main__":
    stop_children_on_interrupt()
    sys.exit(main())
