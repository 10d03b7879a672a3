"""When a program's slot can be emptied, and when a step may write over an array that it reads."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple


class Access(NamedTuple):
    """The slots of one step."""

    read: Sequence[int]
    written: Sequence[int]
    is_fresh: bool


class Release(NamedTuple):
    freed: tuple[int, ...]  # the slots to empty after the step
    spare: tuple[int, ...]  # the positions of the arguments that it may write over


def releases(steps: Sequence[Access], kept: Collection[int]) -> list[Release]:
    """A release for each step. The `kept` slots outlive the run: they are its constants and its outputs."""
    last_use = dict.fromkeys(kept, len(steps))
    last_use_of_views: dict[int, int] = defaultdict(lambda: -1)
    for time, step in reversed(list(enumerate(steps))):
        for slot in (*step.read, *step.written):
            last_use.setdefault(slot, time)
        if not step.is_fresh:
            viewed_until = max((max(last_use[slot], last_use_of_views[slot]) for slot in step.written), default=-1)
            for slot in step.read:
                last_use_of_views[slot] = max(last_use_of_views[slot], viewed_until)

    owned = {slot for step in steps if step.is_fresh for slot in step.written}
    found = []
    for time, step in enumerate(steps):
        freed = {slot for slot in (*step.read, *step.written) if last_use[slot] == time}
        spare = {slot for slot in freed & owned if last_use_of_views[slot] < time}
        found.append(Release(tuple(freed), tuple(at for at, slot in enumerate(step.read) if slot in spare)))
    return found
