"""One step of a row, as a process: `python -m benchmarks.gpu.worker ROW export`, or `ROW STEP --folder EXPORT`."""

import argparse
from pathlib import Path

from benchmarks.gpu.exports import EXPORTED, Export, ensure_export
from benchmarks.gpu.job import Job
from benchmarks.gpu.measurement import without_times
from benchmarks.gpu.rows import AGREEMENT_ROWS, ROWS
from benchmarks.gpu.steps import BASELINES, EXPORT, STEPS
from benchmarks.processes import Outcome, deliver_outcome

_ROWS = ROWS | AGREEMENT_ROWS


def _perform(arguments: argparse.Namespace) -> Outcome:
    row = _ROWS[arguments.row]
    if arguments.step == EXPORT:
        export = ensure_export(row, arguments.small)
        return {"status": EXPORTED, "folder": str(export.folder), "least_bytes": export.script.least_bytes}
    job = Job(row, Export(arguments.folder), arguments.small, arguments.emulate, arguments.step in BASELINES)
    outcome = STEPS[arguments.step].perform(job)
    if arguments.emulate:
        outcome = ({"detail": "on the CPU"} if job.is_baseline else {}) | without_times(outcome)
    return outcome


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("row", choices=_ROWS)
    parser.add_argument("step", choices=[EXPORT, *STEPS])
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--emulate", action="store_true")
    arguments = parser.parse_args()
    deliver_outcome(lambda: _perform(arguments))
