"""Helpers that belong to no layer."""

import operator
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

_Item = TypeVar("_Item")
_Key = TypeVar("_Key")

# A file of ours that changed after this may differ from the code that runs. This is among the first to be imported.
IMPORTED_AT_NS = time.time_ns()


def getter(attribute: str) -> Any:
    """A read-only property that runs no Python code, which a run would notice."""
    return property(operator.attrgetter(attribute))


def picker(keys: Sequence[Any]) -> Callable[[Any], tuple[Any, ...]]:
    """Like `operator.itemgetter`, but it gives a tuple for any number of keys."""
    if len(keys) > 1:
        return operator.itemgetter(*keys)
    if keys:
        (key,) = keys
        return lambda items: (items[key],)
    return lambda items: ()


class BoundedCache(OrderedDict[_Key, _Item]):
    """When it is full, `put` drops the entry that was added, or asked for by `recent`, longest ago. It has no lock."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity

    def recent(self, key: _Key) -> _Item | None:
        if (found := self.get(key)) is not None:
            self.move_to_end(key)
        return found

    def put(self, key: _Key, item: _Item) -> _Item:
        self[key] = item
        if len(self) > self._capacity:
            self.popitem(last=False)
        return item


def reachable(starts: Iterable[_Item], neighbours: Callable[[_Item], Iterable[_Item]]) -> list[_Item]:
    """The starts, then all that they lead to, in the order found. It does not recurse, so paths may be long."""
    found = dict.fromkeys(starts)
    pending = list(found)
    while pending:
        fresh = dict.fromkeys(each for each in neighbours(pending.pop()) if each not in found)
        found |= fresh
        pending += fresh
    return list(found)


def slicer(positions: Sequence[int]) -> Callable[[Any], Sequence[Any]]:
    """A `picker` for a tuple or a list that never runs Python code, which a run would notice."""
    start = positions[0] if positions else 0
    return picker(positions) if len(positions) > 1 else operator.itemgetter(slice(start, start + len(positions)))


def positions_in(items: Iterable[Hashable], among: Iterable[Hashable]) -> list[int]:
    position_of = {item: position for position, item in enumerate(among)}
    return [position_of[item] for item in items]


def numbered(items: Iterable[Hashable], start: int = 0) -> dict[Any, int]:
    """A number for each distinct item, in the order that they come."""
    return {item: number for number, item in enumerate(dict.fromkeys(items), start)}


def lock_that_forks_wait_for() -> AbstractContextManager[object]:
    """A child would otherwise inherit it held, by a thread that it does not have. Make inner locks first."""
    lock = threading.Lock()
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock
