"""Probes what only hardware can confirm, then runs the CUDA tests, all within a time limit."""

import argparse
import sys
import time

from benchmarks.machine import FOUND, describe_machine
from benchmarks.processes import stop_children_on_interrupt
from benchmarks.results import results_path, save_json
from tests.gpu_check.cuda_tests import default_workers, run_cuda_tests
from tests.gpu_check.probe import PROBES, run_probes
from tests.gpu_check.verdict import format_record, is_success

_LIMIT_S = 230  # four minutes, less the time to stop and report
_PROBES_SHARE = 1 / 3  # the most that they may take of it


def main() -> int:
    arguments = _parser().parse_args()
    deadline = time.monotonic() + arguments.limit
    path = results_path("gpu-check.json")
    machine = describe_machine(arguments.emulate)
    record = {"machine": machine, "emulated": arguments.emulate, "probes": {}}
    save_json(path, record)
    if machine["status"] != FOUND:
        print(f"There is no usable GPU: {machine['detail']}. --emulate tries the check without one.")
        return 1

    probes_deadline = deadline - (deadline - time.monotonic()) * (1 - _PROBES_SHARE)
    for name, outcome in run_probes(PROBES, arguments.emulate, arguments.workers, probes_deadline):
        record["probes"][name] = outcome
        save_json(path, record)
        print(f"{name}: {outcome['status']}", flush=True)
    record["probes"] = {name: record["probes"][name] for name in PROBES}

    print("Running the CUDA tests.", flush=True)
    record["tests"], output = run_cuda_tests(
        arguments.tests,
        emulate=arguments.emulate,
        workers=arguments.workers,
        limit_s=deadline - time.monotonic(),
        on_progress=lambda so_far: save_json(path, record | {"tests": so_far}),
    )
    save_json(path, record)
    path.with_suffix(".log").write_text(output)
    print(f"\n{machine['gpu']}. Details: {path}\n{format_record(record)}")
    return 0 if is_success(record) else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m tests.gpu_check", description=__doc__)
    parser.add_argument("tests", nargs="*", metavar="PATH", help="run only the CUDA tests here")
    parser.add_argument("--emulate", action="store_true", help="use the emulated GPU, which confirms nothing")
    parser.add_argument("--limit", type=float, default=_LIMIT_S, help="seconds in all (default: %(default)s)")
    workers = default_workers()
    parser.add_argument("--workers", type=int, default=workers, help="processes at once (default: %(default)s)")
    return parser


if __name__ == "__main__":
    stop_children_on_interrupt()
    sys.exit(main())
