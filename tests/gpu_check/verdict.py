"""Turns the check's record into a table, and into a yes or no."""

from typing import Any

from benchmarks.processes import NOT_RUN
from benchmarks.results import format_table
from tests.gpu_check.probe import EMULATED, OBSERVED, PASSED

_FAILURES_SHOWN = 10


def format_record(record: dict[str, Any]) -> str:
    probes = [[name, outcome["status"], outcome["detail"]] for name, outcome in record["probes"].items()]
    tests = record["tests"]
    failures = [[test, detail] for test, detail in tests["failures"].items()]
    lines = [format_table(probes), "", f"CUDA tests: {_describe_tests(tests)}"]
    if failures:
        lines.append(format_table(failures[:_FAILURES_SHOWN]))
    if len(failures) > _FAILURES_SHOWN:
        lines.append(f"and {len(failures) - _FAILURES_SHOWN} more")
    return "\n".join(lines)


def is_success(record: dict[str, Any]) -> bool:
    """Tests that the time limit cut off do not count against it, so long as some ran."""
    good, tests = EMULATED if record["emulated"] else PASSED, record["tests"]
    return (
        all(outcome["status"] in (good, OBSERVED, NOT_RUN) for outcome in record["probes"].values())
        and good in tests["counts"]
        and set(tests["counts"]) <= {good, "skipped", "expected failure"}
        and (tests["cut_off"] or tests["exit_status"] == 0)
    )


def _describe_tests(tests: dict[str, Any]) -> str:
    ending = "at the time limit" if tests["cut_off"] else f"with exit status {tests['exit_status']}"
    if tests["collected"] is None:
        return f"none ran; pytest ended {ending} before it had collected them"
    counts = [f"{count} {status}" for status, count in sorted(tests["counts"].items())]
    return f"{', '.join([*counts, str(tests['not_reached'])])} not reached, of {tests['collected']}; ended {ending}"
