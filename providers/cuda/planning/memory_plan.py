"""Places a plan's activations in one slab, so that those never alive together share their bytes."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from onnx_gpu.device.arena import align

_TOLERATED_WASTE = 1.03  # beyond this much over the peak of live bytes, another arrangement is tried
_MAX_RETRIES = 6
_RETRY_BUDGET = 2000  # buffers times retries


class Lifetime(NamedTuple):
    """The first and the last step that touch a buffer."""

    first: int
    last: int


class SlabLayout(NamedTuple):
    offsets: list[int]
    nbytes: int
    peak_live_bytes: int


# The buffers from the bottom of the slab up, each with those that are alive with it and lie below it.
_Stacking = list[tuple[int, list[int]]]


class SlabPlanner:
    """Searching for an arrangement is slow. Which buffer lies above which holds for any sizes, so that is kept."""

    def __init__(self, lifetimes: Sequence[Lifetime]) -> None:
        self._lifetimes = lifetimes
        self._overlapping = _find_overlaps(lifetimes)
        self._stacking: _Stacking | None = None
        self._waste = 1.0  # the least that the last search could reach, over the peak of live bytes

    def lay_out(self, nbytes: Sequence[int]) -> SlabLayout:
        sizes = [align(size) for size in nbytes]
        least = max(self._live_bytes(sizes), default=0)
        best = None if self._stacking is None else _offsets_of(self._stacking, sizes)
        if best is None or _height(best, sizes) > least * self._waste * _TOLERATED_WASTE:
            for offsets in self._arrangements(sizes):
                if best is None or _height(offsets, sizes) < _height(best, sizes):
                    best = offsets
                if _height(best, sizes) <= least * _TOLERATED_WASTE:
                    break
            assert best is not None
            self._stacking, self._waste = self._stacking_of(best), _height(best, sizes) / least if least else 1
        return SlabLayout(best, _height(best, sizes), max(self._live_bytes(nbytes), default=0))

    def _arrangements(self, sizes: Sequence[int]) -> Iterator[list[int]]:
        """Each order is tried, and then again with the buffers that ended up highest placed first."""
        orders = [sorted(range(len(sizes)), key=priority) for priority in self._priorities(sizes)]
        for _ in range(1 + min(_MAX_RETRIES, _RETRY_BUDGET // max(len(sizes), 1))):
            for order in orders:
                offsets = self._place_greedily(sizes, order)
                yield offsets
                height = _height(offsets, sizes)
                order.sort(key=lambda buffer: offsets[buffer] + sizes[buffer] < height)

    def _live_bytes(self, sizes: Sequence[int]) -> list[int]:
        """At each step."""
        changes = [0] * (max((life.last for life in self._lifetimes), default=-2) + 2)
        for life, size in zip(self._lifetimes, sizes, strict=True):
            changes[life.first] += size
            changes[life.last + 1] -= size
        return list(itertools.accumulate(changes))

    def _priorities(self, sizes: Sequence[int]) -> list[Callable[[int], tuple[int, ...]]]:
        """Orders in which to place the buffers. None is best for every model."""
        lives, live_bytes = self._lifetimes, self._live_bytes(sizes)

        def crowding(buffer: int) -> int:
            return max(live_bytes[lives[buffer].first : lives[buffer].last + 1])

        return [
            lambda buffer: (-sizes[buffer], lives[buffer].first),
            lambda buffer: (-crowding(buffer), -sizes[buffer]),
            lambda buffer: (-crowding(buffer), lives[buffer].first - lives[buffer].last),
            lambda buffer: (-sizes[buffer] * (lives[buffer].last - lives[buffer].first + 1),),
            lambda buffer: (-sizes[buffer], -lives[buffer].last),
            lambda buffer: (lives[buffer].first - lives[buffer].last, -sizes[buffer]),
        ]

    def _place_greedily(self, sizes: Sequence[int], order: Sequence[int]) -> list[int]:
        """Each buffer goes into the lowest gap that those placed before it leave."""
        offsets: dict[int, int] = {}
        for buffer in order:
            taken = sorted((offsets[other], sizes[other]) for other in self._overlapping[buffer] if other in offsets)
            offset = 0
            for start, size in taken:
                if offset + sizes[buffer] <= start:
                    break
                offset = max(offset, start + size)
            offsets[buffer] = offset
        return [offsets[buffer] for buffer in range(len(sizes))]

    def _stacking_of(self, offsets: Sequence[int]) -> _Stacking:
        order = sorted(range(len(offsets)), key=offsets.__getitem__)
        height = {buffer: position for position, buffer in enumerate(order)}
        return [(each, [other for other in self._overlapping[each] if height[other] < height[each]]) for each in order]


def _find_overlaps(lifetimes: Sequence[Lifetime]) -> list[list[int]]:
    overlapping: list[list[int]] = [[] for _ in lifetimes]
    alive: list[int] = []
    for buffer in sorted(range(len(lifetimes)), key=lifetimes.__getitem__):
        alive = [other for other in alive if lifetimes[other].last >= lifetimes[buffer].first]
        for other in alive:
            overlapping[other].append(buffer)
        overlapping[buffer] += alive
        alive.append(buffer)
    return overlapping


def _offsets_of(stacking: _Stacking, sizes: Sequence[int]) -> list[int]:
    offsets = [0] * len(sizes)
    for buffer, below in stacking:
        offsets[buffer] = max((offsets[other] + sizes[other] for other in below), default=0)
    return offsets


def _height(offsets: Sequence[int], sizes: Sequence[int]) -> int:
    return max((offset + size for offset, size in zip(offsets, sizes, strict=True)), default=0)
