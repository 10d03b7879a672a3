"""What the CPU provider aims for, and the table that says whether it got there."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from benchmarks.cpu.worker import BASELINE, MEASURED, OURS
from benchmarks.processes import Outcome
from benchmarks.results import format_table, verdict

Rounds: TypeAlias = Mapping[str, Sequence[Outcome]]  # by runtime, an outcome for each of its processes


class Row(NamedTuple):
    name: str
    threads: int  # 0 for each runtime's default


class Target(NamedTuple):
    """`figure` is at most so many times the baseline's, or our own figure `against`. None only shows it."""

    title: str
    figure: str
    by_default: float | None = None
    on_one_thread: float | None = None
    against: str | None = None


def _run_time(by_default: float | None, on_one_thread: float | None) -> Target:
    return Target("run, ms", "run_ms", by_default, on_one_thread)


TARGETS = {
    "minilm": [_run_time(2, 1.5)],
    "bert_dynamo": [
        _run_time(2, 1.5),
        Target("load and first result, ms", "first_result_ms", 1, 1),
        Target("peak growth / weights, MB", "growth_mb", 1.3, 1.3, against="weights_mb"),
    ],
    "resnet50_dynamo": [_run_time(2, 2)],
    "silero": [_run_time(None, 3)],
    "ocr6_det": [_run_time(None, 5)],
    "magika": [_run_time(None, 5)],
    "minilm_int8": [_run_time(4, None)],
    "smollm2_int4": [_run_time(None, None), Target("load and first result, ms", "first_result_ms")],
    "smollm2_int4-step": [_run_time(4, None)],
}


def first_failure(rounds: Rounds) -> str | None:
    for runtime, outcomes in rounds.items():
        for outcome in outcomes:
            if outcome["status"] != MEASURED:
                return f"{runtime} {outcome['status']}: {outcome['detail']}"
    return None


def format_rows(rows: Mapping[Row, Rounds]) -> str:
    lines = [["row", "threads", "figure", OURS, "against", "ratio", "target", ""]]
    for row, rounds in rows.items():
        label = [row.name, str(row.threads or "default")]
        if failure := first_failure(rounds):
            lines.append([*label, *[""] * 5, failure])
        else:
            lines += [[*label, *_target_cells(target, row, rounds)] for target in TARGETS[row.name]]
    if measured := [rounds for rounds in rows.values() if not first_failure(rounds)]:
        together = {name: [each for rounds in measured for each in rounds[name]] for name in (OURS, BASELINE)}
        lines += [["start-up", "", *cells] for cells in _start_up_cells(together)]
    return format_table(lines)


def _target_cells(target: Target, row: Row, rounds: Rounds) -> list[str]:
    ours = _least(rounds[OURS], target.figure)
    against = _least(rounds[OURS], target.against) if target.against else _least(rounds[BASELINE], target.figure)
    if (ratio := target.on_one_thread if row.threads else target.by_default) is None:
        return [target.title, *_compared(ours, against), "", ""]
    return [target.title, *_compared(ours, against), f"{ratio:g}", verdict(ours <= ratio * against)]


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
