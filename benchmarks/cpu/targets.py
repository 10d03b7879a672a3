"""What the CPU provider aims for, and the table that says whether it got there."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from benchmarks.cpu.worker import BASELINE, MEASURED, OURS
from benchmarks.processes import Outcome
from benchmarks.results import format_table, verdict

Rounds: TypeAlias = Mapping[str, Sequence[Outcome]]  # by runtime, an outcome for each of its processes


class Target(NamedTuple):
    """`figure` is at most `ratio` times the baseline's, or times our own figure `against`. None only shows it."""

    title: str
    figure: str
    ratio: float | None
    against: str | None = None


def _run_time(ratio: float) -> Target:
    return Target("run, ms", "run_ms", ratio)


TARGETS = {
    "minilm": [_run_time(1.5)],
    "bert_dynamo": [
        _run_time(1.5),
        Target("load and first result, ms", "first_result_ms", 1),
        Target("load and two results, ms", "second_result_ms", None),
        Target("peak growth / weights, MB", "growth_mb", 1.3, against="weights_mb"),
    ],
    "resnet50_dynamo": [_run_time(2)],
    "silero": [_run_time(3)],
    "ocr6_det": [_run_time(5)],
    "magika": [_run_time(5)],
}


def first_failure(rounds: Rounds) -> str | None:
    for runtime, outcomes in rounds.items():
        for outcome in outcomes:
            if outcome["status"] != MEASURED:
                return f"{runtime} {outcome['status']}: {outcome['detail']}"
    return None


def format_rows(rows: Mapping[str, Rounds]) -> str:
    lines = [["row", "figure", OURS, "against", "ratio", "target", ""]]
    for row, rounds in rows.items():
        if failure := first_failure(rounds):
            lines.append([row, *[""] * 5, failure])
        else:
            lines += [[row, *_target_cells(target, rounds)] for target in TARGETS[row]]
    if measured := [rounds for rounds in rows.values() if not first_failure(rounds)]:
        together = {name: [each for rounds in measured for each in rounds[name]] for name in (OURS, BASELINE)}
        lines += [["start-up", *cells] for cells in _start_up_cells(together)]
    return format_table(lines)


def _target_cells(target: Target, rounds: Rounds) -> list[str]:
    ours = _least(rounds[OURS], target.figure)
    against = _least(rounds[OURS], target.against) if target.against else _least(rounds[BASELINE], target.figure)
    if target.ratio is None:
        return [target.title, *_compared(ours, against), "", ""]
    return [target.title, *_compared(ours, against), f"{target.ratio:g}", verdict(ours <= target.ratio * against)]


def _start_up_cells(rounds: Rounds) -> list[list[str]]:
    unneeded = sorted({name for outcome in rounds[OURS] for name in outcome["unneeded_modules"]})
    return [
        ["import, ms", *_compared(_least(rounds[OURS], "import_ms"), _least(rounds[BASELINE], "import_ms")), "", ""],
        ["unneeded imports", ", ".join(unneeded) or "none", "", "", "none", verdict(not unneeded)],
    ]


def _least(outcomes: Sequence[Outcome], figure: str) -> float:
    """Whatever else the machine does can only add to a figure."""
    return float(min(outcome[figure] for outcome in outcomes))


def _compared(ours: float, against: float) -> list[str]:
    return [f"{ours:.4g}", f"{against:.4g}", f"{ours / against:.2f}"]
