"""Everything that a run has found so far, with the figures that follow from several steps together."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from benchmarks.gpu import steps
from benchmarks.gpu.ceilings import COPY, GEMM
from benchmarks.gpu.measurement import AGREES
from benchmarks.gpu.roofline import Roofline, place_on_roofline
from benchmarks.gpu.rows import Row
from benchmarks.processes import Outcome

_TIMED = "A call's time is the host's, until the GPU has finished it, with inputs and outputs on the GPU."
_NOT_TIMED = "Emulated: outputs were compared, and nothing was timed."


@dataclass
class Report:
    machine: Outcome
    rows: Sequence[Row]
    emulated: bool
    small: bool
    ceilings: dict[str, Outcome] = field(default_factory=dict)
    outcomes: dict[str, dict[str, Outcome]] = field(default_factory=dict)  # by row and step

    def add(self, row: Row, step: str, outcome: Outcome) -> None:
        outcomes = self.outcomes.setdefault(row.name, {})
        outcome = outcomes[step] = dict(outcome)
        if "call_ms" in outcome:
            outcome["items_per_s"] = row.batch / (outcome["call_ms"] / 1000)
            if ours := outcomes.get(steps.OURS, {}).get("call_ms"):
                outcome["times_onnx_gpu"] = outcome["call_ms"] / ours
        if step == steps.ROOFLINE and outcome["status"] == AGREES:
            flops_per_s = self.ceilings.get(GEMM, {}).get(f"{row.precision.arithmetic}_flops_per_s")
            outcome |= place_on_roofline(outcome["launches"], Roofline(self.copy_bytes_per_s, flops_per_s))

    @property
    def timed(self) -> str:
        return _NOT_TIMED if self.emulated else _TIMED

    @property
    def copy_bytes_per_s(self) -> float | None:
        rate: float | None = self.ceilings.get(COPY, {}).get("bytes_per_s")
        return rate

    @property
    def is_right(self) -> bool:
        """Whether onnx_gpu gave the right outputs wherever it was to run. A missed target does not count."""
        return all(
            self.outcomes.get(row.name, {}).get(step, {}).get("status") == AGREES
            for row in self.rows
            for step in row.steps
            if step not in steps.BASELINES
        )

    def verdicts(self, row: Row) -> list[dict[str, Any]]:
        outcomes = {} if self.small else self.outcomes.get(row.name, {})  # the targets are for the real sizes
        return [target.judge(outcomes, self.copy_bytes_per_s) for target in row.targets]

    def as_json(self) -> dict[str, Any]:
        return {
            "machine": self.machine,
            "emulated": self.emulated,
            "small": self.small,
            "timed": self.timed,
            "ceilings": self.ceilings,
            "targets": {row.name: self.verdicts(row) for row in self.rows if row.targets},
            "rows": self.outcomes,
        }
