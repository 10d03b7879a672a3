"""`python -m benchmarks.gpu [ROW...]`. It exits with 1 unless onnx_gpu gave the right outputs in every row."""

import argparse
import math
import sys
import time
from collections.abc import Iterator

from benchmarks.gpu.ceilings import COPY, GEMM
from benchmarks.gpu.report import Report
from benchmarks.gpu.rows import ROWS, select_rows
from benchmarks.gpu.schedule import Schedule, commands_for
from benchmarks.gpu.steps import ROOFLINE
from benchmarks.gpu.table import format_report
from benchmarks.machine import FOUND, describe_machine
from benchmarks.processes import stop_children_on_interrupt
from benchmarks.results import results_path, save_json


def main() -> int:
    parser = _parser()
    arguments = parser.parse_args()
    deadline = time.monotonic() + arguments.total
    try:
        rows = select_rows(arguments.rows, arguments.skip)
    except ValueError as error:
        parser.error(str(error))

    machine = describe_machine(arguments.emulate)
    if machine["status"] != FOUND:
        print(f"There is no usable GPU: {machine['detail']}. --emulate --small tries the benchmark without one.")
        return 1

    report = Report(machine, rows, arguments.emulate, arguments.small)
    path = results_path("gpu-bench.json")
    for progress in _fill(report, arguments.limit, deadline):
        save_json(path, report.as_json())
        path.with_suffix(".txt").write_text(format_report(report) + "\n")
        print(progress, flush=True)
    print(f"\n{format_report(report)}\nDetails: {path}")
    return 0 if report.is_right else 1


def _fill(report: Report, row_limit_s: float, deadline: float) -> Iterator[str]:
    """Runs everything, with a line of progress after each step."""
    schedule = Schedule(commands_for(report.small, report.emulated))
    ceilings = [COPY, *[GEMM] * any(ROOFLINE in row.steps for row in report.rows)]
    for name, outcome in schedule.run_ceilings(ceilings, deadline):
        report.ceilings[name] = outcome
        yield f"{name}: {outcome['status']}"
    for row in report.rows:
        for step, outcome in schedule.run_row(row, row_limit_s, deadline):
            report.add(row, step, outcome)
            yield f"{row.name} {step}: {outcome['status']}"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description="Time onnx_gpu beside other runtimes.")
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"a model, a glob, or one of {', '.join(ROWS)}")
    parser.add_argument("--limit", type=float, default=480, help="seconds for each row (default: %(default)s)")
    parser.add_argument("--total", type=float, default=math.inf, help="seconds for the whole run")
    parser.add_argument("--skip", action="append", default=[], metavar="STEP", help="a step, or a glob, to leave out")
    parser.add_argument("--small", action="store_true", help="use models of a few narrow layers")
    parser.add_argument("--emulate", action="store_true", help="use the emulated GPU, and time nothing")
    return parser


if __name__ == "__main__":
    stop_children_on_interrupt()
    sys.exit(main())
