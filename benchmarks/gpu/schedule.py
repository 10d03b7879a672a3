"""Runs each export and step in a process of its own. A step that is timed has the machine to itself.

Every deadline is by `time.monotonic`.
"""

import functools
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeAlias

from benchmarks.gpu.exports import EXPORTED
from benchmarks.gpu.rows import Row
from benchmarks.gpu.steps import AGREEMENT, EXPORT, STEPS
from benchmarks.processes import Outcome, collect_before, collect_side_by_side, python_module, was_cut_short

CommandFor: TypeAlias = Callable[..., Sequence[str]]  # takes a module of this folder, and its arguments

_CORES_FOR_AN_EXPORT_AHEAD = 2
_CEILING_LIMIT_S = 60


class Schedule:
    def __init__(self, command_for: CommandFor) -> None:
        self._command_for = command_for
        self._cores = len(os.sched_getaffinity(0))
        self._pool = ThreadPoolExecutor(max(self._cores // _CORES_FOR_AN_EXPORT_AHEAD, 1))
        self._exports: dict[str, Future[Outcome]] = {}
        self._cut_short: set[str] = set()  # these are made again when they are next asked for

    def export_ahead(self, rows: Iterable[Row], limit_s: float, deadline: float) -> None:
        """Side by side and in the background, for a caller with other work to do that is not timed."""
        for row in rows:
            self._export(row, _CORES_FOR_AN_EXPORT_AHEAD, limit_s, deadline)

    def run_ceilings(self, names: Iterable[str], deadline: float) -> Iterator[tuple[str, Outcome]]:
        wait(self._exports.values())
        command_for = functools.partial(self._command_for, "ceilings")
        return run_steps(command_for, dict.fromkeys(names, _CEILING_LIMIT_S), deadline)

    def run_row(self, row: Row, limit_s: float, deadline: float) -> Iterator[tuple[str, Outcome]]:
        """Its export, made now unless it was made before, and then its steps. The limit is for each of the two."""
        export = self._export(row, self._cores, limit_s, deadline).result()
        yield EXPORT, export
        if export["status"] == EXPORTED:
            wait(self._exports.values())
            limits_s = {name: step.limit_s for name, step in STEPS.items() if name in row.steps}
            command_for = functools.partial(self._step_command, row, export)
            yield from run_steps(command_for, limits_s, min(time.monotonic() + limit_s, deadline))

    def run_agreements(self, rows: Sequence[Row], limit_s: float, deadline: float) -> Iterator[tuple[str, Outcome]]:
        """By row, and side by side, since nothing is timed. A row without an export has that outcome."""
        self.export_ahead(rows, limit_s, deadline)
        commands = {}
        for row in rows:
            export = self._exports[row.export_name].result()
            if export["status"] == EXPORTED:
                commands[row.name] = self._step_command(row, export, AGREEMENT)
            else:
                yield row.name, export
        yield from collect_side_by_side(commands, self._cores, STEPS[AGREEMENT].limit_s, deadline)

    def _export(self, row: Row, cores: int, limit_s: float, deadline: float) -> Future[Outcome]:
        name = row.export_name

        def export() -> Outcome:
            # PyTorch and OpenBLAS would each take every core.
            command = ["env", f"OMP_NUM_THREADS={cores}", *self._command_for("worker", row.name, EXPORT)]
            outcome = collect_before(command, limit_s, deadline)
            if was_cut_short(outcome, deadline):
                self._cut_short.add(name)
            return outcome

        if name not in self._exports or name in self._cut_short:
            self._cut_short.discard(name)
            self._exports[name] = self._pool.submit(export)
        return self._exports[name]

    def _step_command(self, row: Row, export: Outcome, step: str) -> Sequence[str]:
        return self._command_for("worker", row.name, step, "--folder", export["folder"])


def run_steps(
    command_for: Callable[[str], Sequence[str]], limits_s: Mapping[str, float], deadline: float
) -> Iterator[tuple[str, Outcome]]:
    """Each step's outcome as it comes."""
    for step, limit_s in limits_s.items():
        yield step, collect_before(command_for(step), limit_s, deadline)


def commands_for(small: bool, emulate: bool) -> CommandFor:
    flags = [*["--small"] * small, *["--emulate"] * emulate]
    return lambda module, *arguments: python_module(f"benchmarks.gpu.{module}", *arguments, *flags)
