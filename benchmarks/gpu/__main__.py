"""`python -m benchmarks.gpu [ROW...]`. It exits with 1 unless onnx_gpu gave the right outputs in every row."""

import argparse
import functools
import sys

from benchmarks.gpu.measurement import AGREES
from benchmarks.gpu.rows import ROWS, select_rows
from benchmarks.gpu.runtimes import OURS, RUNTIMES
from benchmarks.gpu.schedule import run_row
from benchmarks.gpu.table import format_rows
from benchmarks.machine import FOUND, describe_machine
from benchmarks.processes import Outcome, python_module, stop_children_on_interrupt
from benchmarks.results import results_path, save_json

_TIMED = "Host time from one call until the GPU has finished it, with inputs and outputs on the GPU."
_NOT_TIMED = "Emulated: outputs were compared, and nothing was timed."


def main() -> int:
    parser = _parser()
    arguments = parser.parse_args()
    try:
        rows = select_rows(arguments.rows)
    except ValueError as error:
        parser.error(str(error))

    machine = describe_machine(arguments.emulate)
    if machine["status"] != FOUND:
        print(f"There is no usable GPU: {machine['detail']}. --emulate --small tries the benchmark without one.")
        return 1

    outcomes: dict[str, dict[str, Outcome]] = {}
    timed = _NOT_TIMED if arguments.emulate else _TIMED
    record = {"machine": machine, "emulated": arguments.emulate, "small": arguments.small, "timed": timed}
    path = results_path("gpu-bench.json")
    flags = [*["--small"] * arguments.small, *["--emulate"] * arguments.emulate]
    limits_s = {name: runtime.limit_s for name, runtime in RUNTIMES.items() if name not in arguments.skip}
    for row in rows:
        command_for = functools.partial(python_module, "benchmarks.gpu.worker", *flags, row.name)
        for step, outcome in run_row(command_for, limits_s, arguments.limit):
            outcomes.setdefault(row.name, {})[step] = outcome
            save_json(path, record | {"rows": outcomes})
            print(f"{row.name} {step}: {outcome['status']}", flush=True)

    print(f"\n{machine['gpu']}{', small models' * arguments.small}. {timed} Details: {path}")
    print(format_rows(outcomes))
    return 0 if all(steps.get(OURS, {}).get("status") == AGREES for steps in outcomes.values()) else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description="Time onnx_gpu beside other runtimes.")
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"a model, a glob, or one of {', '.join(ROWS)}")
    parser.add_argument("--limit", type=float, default=480, help="seconds for each row (default: %(default)s)")
    baselines = [name for name in RUNTIMES if name != OURS]
    parser.add_argument("--skip", action="append", default=[], choices=baselines, help="leave a baseline out")
    parser.add_argument("--small", action="store_true", help="use models of a few narrow layers")
    parser.add_argument("--emulate", action="store_true", help="use the emulated GPU, and time nothing")
    return parser


if __name__ == "__main__":
    stop_children_on_interrupt()
    sys.exit(main())
