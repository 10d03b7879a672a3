"""Places a plan's activations in one slab, so that those never alive together share their bytes."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from onnx_gpu.device.arena import align

_TOLERATED_WASTE = 1.03  # beyond this much over the peak of live bytes, another arrangement is tried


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

    def lay_out(self, nbytes: Sequence[int]) -> SlabLayout:
        sizes = [align(size) for size in nbytes]
        good_enough = max(self._live_bytes(sizes), default=0) * _TOLERATED_WASTE
        best = None if self._stacking is None else _offsets_of(self._stacking, sizes)
        for priority in self._priorities(sizes):
            if best is not None and _height(best, sizes) <= good_enough:
                break
            offsets = self._place_greedily(sizes, priority)
            if best is None or _height(offsets, sizes) < _height(best, sizes):
                best, self._stacking = offsets, self._stacking_of(offsets)
        assert best is not None
        return SlabLayout(best, _height(best, sizes), max(self._live_bytes(nbytes), default=0))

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

    def _place_greedily(self, sizes: Sequence[int], priority: Callable[[int], tuple[int, ...]]) -> list[int]:
        """Each buffer goes into the lowest gap that those placed before it leave."""
        offsets: dict[int, int] = {}
        for buffer in sorted(range(len(sizes)), key=priority):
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
