"""One step of a row, as a process: `python -m benchmarks.gpu.worker ROW export`, or `ROW RUNTIME --folder EXPORT`."""

import argparse
from pathlib import Path

from benchmarks.gpu.exports import Export, ensure_export
from benchmarks.gpu.job import Job
from benchmarks.gpu.measurement import measure
from benchmarks.gpu.rows import ROWS
from benchmarks.gpu.runtimes import OURS, RUNTIMES
from benchmarks.processes import Outcome, deliver_outcome

EXPORT, EXPORTED = "export", "exported"


def _perform(arguments: argparse.Namespace) -> Outcome:
    row = ROWS[arguments.row]
    if arguments.step == EXPORT:
        return {"status": EXPORTED, "folder": str(ensure_export(row, arguments.small).folder)}
    job = Job(row, Export(arguments.folder), arguments.small, arguments.emulate)
    runner = RUNTIMES[arguments.step].load(job)
    outcome = measure(runner, job.export.read_expected(), row.precision.tolerance, timed=not job.emulate)
    return {"detail": "on the CPU"} | outcome if job.emulate and arguments.step != OURS else outcome


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("row", choices=ROWS)
    parser.add_argument("step", choices=[EXPORT, *RUNTIMES])
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--emulate", action="store_true")
    arguments = parser.parse_args()
    deliver_outcome(lambda: _perform(arguments))
