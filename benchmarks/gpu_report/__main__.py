"""Checks and times onnx_gpu on this GPU, with what tells most first, and prints a page to paste into a report."""

import argparse
import sys
import time

from benchmarks.gpu.report import Report
from benchmarks.gpu.rows import ROWS
from benchmarks.gpu.table import format_report
from benchmarks.gpu_report.page import format_page
from benchmarks.gpu_report.record import Record
from benchmarks.gpu_report.stages import STAGES, Run
from benchmarks.machine import FOUND, describe_machine, has_nvidia_driver
from benchmarks.processes import keep_bytecode_for_children, stop_children_on_interrupt
from benchmarks.results import results_path, save_json

_LIMIT_S = 540
_SECONDS_TO_STOP = 12  # to start this process, end its last child, and write


def main() -> int:
    parser, start = _parser(), time.monotonic()
    arguments = parser.parse_args()
    if unknown := [stage for stage in arguments.stages if stage not in STAGES]:
        parser.error(f"there is no stage {unknown[0]!r}; the stages are {', '.join(STAGES)}")
    stages = [stage for stage in STAGES if stage in (arguments.stages or STAGES)]

    keep_bytecode_for_children()
    # Where there is a driver, a GPU that cannot be used is the finding, and a rehearsal would hide it.
    emulate = arguments.emulate or not has_nvidia_driver()
    if emulate:
        why = "As asked," if arguments.emulate else "There is no NVIDIA driver, so"
        print(f"{why} this is a rehearsal on the emulator. It confirms nothing about a GPU.", flush=True)
    machine = describe_machine(emulate)
    record = Record(Report(machine, list(ROWS.values()), emulate, small=emulate or arguments.small), stages)
    path = results_path("gpu-report.json")

    def save() -> None:
        save_json(path, record.as_json())
        path.with_suffix(".log").write_text("\n".join(record.log) + "\n", errors="replace")
        path.with_suffix(".md").write_text(format_page(record) + "\n", errors="replace")
        if record.benchmark.outcomes:
            path.with_suffix(".txt").write_text(format_report(record.benchmark) + "\n", errors="replace")

    if machine["status"] == FOUND:
        Run(record, start, save).run_stages(start + arguments.limit - _SECONDS_TO_STOP)
    save()
    print(f"\nThis page is {path.with_suffix('.md')}, and the details are beside it.\n\n{format_page(record)}")
    return 0 if record.is_success else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_report", description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"run only these, of {', '.join(STAGES)}")
    parser.add_argument("--limit", type=float, default=_LIMIT_S, help="seconds in all (default: %(default)s)")
    parser.add_argument("--small", action="store_true", help="use models of a few narrow layers, and a smaller sample")
    parser.add_argument("--emulate", action="store_true", help="rehearse on the emulator, at the small size")
    return parser


if __name__ == "__main__":
    stop_children_on_interrupt()
    sys.exit(main())
