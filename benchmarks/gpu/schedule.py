"""Makes the exports side by side, and then runs each step in a process of its own, alone on the machine."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

from benchmarks.gpu.rows import Row
from benchmarks.gpu.steps import EXPORT
from benchmarks.processes import Outcome, collect_outcome

CommandFor: TypeAlias = Callable[..., Sequence[str]]  # takes the worker's arguments

_FEWEST_CORES_FOR_AN_EXPORT = 2


def export_all(command_for: CommandFor, rows: Sequence[Row], limit_s: float, deadline: float) -> dict[str, Outcome]:
    """By export name. A GPU machine has many cores, and its GPU would idle while one model after another was traced."""
    distinct = {row.export_name: row for row in rows}
    cores = len(os.sched_getaffinity(0))
    at_once = max(min(cores // _FEWEST_CORES_FOR_AN_EXPORT, len(distinct)), 1)
    share_of_cores = "env", f"OMP_NUM_THREADS={cores // at_once}"  # PyTorch and OpenBLAS would each take them all

    def export(row: Row) -> Outcome:
        command = [*share_of_cores, *command_for(row.name, EXPORT)]
        return collect_outcome(command, min(limit_s, deadline - time.monotonic()))

    with ThreadPoolExecutor(at_once) as pool:
        return dict(zip(distinct, pool.map(export, distinct.values()), strict=True))


def run_steps(
    command_for: Callable[[str], Sequence[str]], limits_s: Mapping[str, float], deadline: float
) -> Iterator[tuple[str, Outcome]]:
    """Each step's outcome as it comes. The deadline is by `time.monotonic`."""
    for step, limit_s in limits_s.items():
        yield step, collect_outcome(command_for(step), min(limit_s, deadline - time.monotonic()))
