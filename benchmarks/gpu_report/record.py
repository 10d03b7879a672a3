"""Everything that the report has found so far, and whether any of it is a fault."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from benchmarks.gpu.measurement import AGREES, WRONG
from benchmarks.gpu.report import Report
from benchmarks.gpu.steps import BASELINES
from benchmarks.machine import FOUND
from benchmarks.processes import CRASHED, FAILED, TIMED_OUT, Outcome
from tests.gpu_check.probe import EMULATED, PASSED
from tests.gpu_check.verdict import why_tests_fell_short

NOT_REACHED = "not reached"  # the stage's time ran out, whereas what "timed out" used up a limit of its own

_BAD = (FAILED, CRASHED, TIMED_OUT, WRONG)


class Problem(NamedTuple):
    where: str
    status: str
    detail: str
    is_ours: bool = True


class Record:
    def __init__(self, benchmark: Report, stages: Sequence[str]) -> None:
        self.benchmark = benchmark
        self.stages: dict[str, Outcome] = {stage: {"status": NOT_REACHED} for stage in stages}
        self.probes: dict[str, Outcome] = {}
        self.tests: dict[str, dict[str, Any]] = {}  # by stage
        self.agreement: dict[str, Outcome] = {}  # by row
        self.log: list[str] = []

    def problems(self) -> Iterator[Problem]:
        if self.benchmark.machine["status"] != FOUND:
            yield Problem("the GPU", "unusable", self.benchmark.machine["detail"])
        for outcomes in self.stages, self.probes, self.agreement:
            yield from (_problem(name, each) for name, each in outcomes.items() if each["status"] in _BAD)
        for row, outcomes in self.benchmark.outcomes.items():
            for step, outcome in outcomes.items():
                if outcome["status"] in _BAD:
                    yield _problem(f"{row} {step}", outcome, is_ours=step not in BASELINES)
        for name, outcome in self.benchmark.ceilings.items():
            if outcome["status"] in _BAD:
                yield _problem(f"{name} ceiling", outcome, is_ours=False)
        failures: dict[str, str] = {}  # the sample runs again among the other tests
        for stage, tests in self.tests.items():
            failures |= tests["failures"]
            if not tests["failures"] and (reason := why_tests_fell_short(tests, self.benchmark.emulated)):
                yield Problem(stage, FAILED, reason)
        yield from (Problem(test, FAILED, detail) for test, detail in failures.items())

    @property
    def is_success(self) -> bool:
        """What the time did not reach does not count against it, so long as something was confirmed."""
        return self._has_confirmed_anything and not any(problem.is_ours for problem in self.problems())

    @property
    def _has_confirmed_anything(self) -> bool:
        steps = [outcome for outcomes in self.benchmark.outcomes.values() for outcome in outcomes.values()]
        statuses = {outcome["status"] for outcome in (*self.probes.values(), *self.agreement.values(), *steps)}
        return bool(statuses.union(*(tests["counts"] for tests in self.tests.values())) & {PASSED, EMULATED, AGREES})

    def as_json(self) -> dict[str, Any]:
        found = {"stages": self.stages, "probes": self.probes, "tests": self.tests, "agreement": self.agreement}
        return self.benchmark.as_json() | found


def _problem(where: str, outcome: Outcome, is_ours: bool = True) -> Problem:
    return Problem(where, outcome["status"], outcome.get("detail", ""), is_ours)
