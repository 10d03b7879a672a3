"""Runs the CUDA tests until a time limit, and counts what became of them."""

import importlib.util
import json
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from benchmarks.processes import python_module, run_limited
from tests.gpu_check.sample import FAMILIES, FILES, family_of

_FAILURES = ("failed", "not collected")
_SECONDS_BETWEEN_SAVES = 3
_MAX_RESTARTS = 1000  # xdist's default gives up after a few crashes
_MAX_WORKERS = 16  # each holds a CUDA context, and they share one GPU
_MAX_TRACEBACKS = 200
_TEST_LIMIT_S = 60


def default_workers() -> int:
    return min(len(os.sched_getaffinity(0)), _MAX_WORKERS)


def sample_selection(small: bool) -> list[str]:
    return [f"--check-sample={'first-cases' if small else 'all-cases'}", *FILES]


def run_cuda_tests(
    selection: Sequence[str],
    *,
    emulate: bool,
    workers: int,
    limit_s: float,
    on_progress: Callable[[dict[str, Any]], None],
    test_limit_s: float = _TEST_LIMIT_S,
) -> tuple[dict[str, Any], str]:
    """The summary, and pytest's output. `selection` is further arguments for pytest."""
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as pool:
        journal = Path(folder, "journal")
        journal.touch()
        arguments = ["-m", "cuda and not full", "-q", "--tb=short", "--continue-on-collection-errors"]
        arguments += ["-p", "no:cacheprovider", "-p", "tests.gpu_check.plugin", f"--check-journal={journal}"]
        arguments += [f"--check-test-limit={test_limit_s}", *["--check-emulate"] * emulate]
        if importlib.util.find_spec("xdist"):
            # Small chunks, or each worker would start on a distant part of the order.
            arguments += ["-n", str(workers), "--maxschedchunk=4", f"--max-worker-restart={_MAX_RESTARTS}"]
        running = pool.submit(run_limited, python_module("pytest", *arguments, *selection), limit_s, {})
        while not wait([running], _SECONDS_BETWEEN_SAVES).done:
            on_progress(_summarise(journal))
        code, output = running.result()
        return _summarise(journal) | {"cut_off": code is None, "exit_status": code}, output


def _summarise(journal: Path) -> dict[str, Any]:
    collected, results = None, {}
    for line in journal.read_text().split("\n")[:-1]:  # the last line may be half written
        event = json.loads(line)
        if "collected" in event:
            collected = event["collected"]
        elif results.get(event["test"], {}).get("status") not in _FAILURES:  # the first failure is the cause
            results[event["test"]] = event
    counts = Counter(result["status"] for result in results.values())
    failed = [result for result in results.values() if result["status"] in _FAILURES]
    families = {family: Counter() for family in FAMILIES}
    for test, result in results.items():
        if family := family_of(test):
            families[family][result["status"]] += 1
    return {
        "collected": collected,
        "counts": dict(counts),
        "not_reached": None if collected is None else collected - (len(results) - counts["not collected"]),
        "families": families,
        "failures": {result["test"]: result["detail"] for result in failed},
        # pytest prints them only at its end, which a run that is cut off never reaches.
        "tracebacks": {result["test"]: result.get("traceback") for result in failed[:_MAX_TRACEBACKS]},
    }
