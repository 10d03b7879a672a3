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
    lines = [format_table(probes), "", f"CUDA tests: {describe_tests(tests)}"]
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
        and not why_tests_fell_short(tests, record["emulated"])
    )


def why_tests_fell_short(tests: dict[str, Any], emulated: bool) -> str | None:
    """Also of tests that are still running, which have no exit status yet."""
    if unexpected := set(tests["counts"]) - {EMULATED if emulated else PASSED, "skipped", "expected failure"}:
        return ", ".join(f"{tests['counts'][status]} {status}" for status in sorted(unexpected))
    return f"pytest ended with exit status {tests['exit_status']}" if tests.get("exit_status") else None


def describe_tests(tests: dict[str, Any]) -> str:
    if "cut_off" not in tests:
        ending = "still running"
    else:
        ending = "ended at the time limit" if tests["cut_off"] else f"ended with exit status {tests['exit_status']}"
    if tests["collected"] is None:
        return f"none collected; {ending}"
    counts = [f"{count} {status}" for status, count in sorted(tests["counts"].items())]
    return f"{', '.join([*counts, str(tests['not_reached'])])} not reached, of {tests['collected']}; {ending}"
