"""Places a plan's activations in one slab, so that those never alive together share their bytes."""

import bisect
import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from onnx_gpu._util import picker
from onnx_gpu.device.arena import align

_TOLERATED_WASTE = 1.03  # beyond this much over the peak of live bytes, another arrangement is tried
_MAX_RETRIES = 6
_RETRY_BUDGET = 2000  # buffers times retries
_MAX_OVERLAPS = 1_000_000  # pairs of buffers that are alive together; a search takes time for each
_MAX_OVERLAPS_PER_BUFFER = 32  # more pairs than that are searched only if each buffer is in so few


class Lifetime(NamedTuple):
    """The first and the last step that touch a buffer."""

    first: int
    last: int


class SlabOffsets(NamedTuple):
    offsets: Sequence[int]
    nbytes: int


class _Stacking:
    """Which buffer lies above which. That holds for any sizes, and like layers' buffers come to lie at one level."""

    def __init__(self, offsets: Sequence[int], overlapping: Sequence[Sequence[int]], kinds: Sequence[int]) -> None:
        levels: dict[frozenset[tuple[int, int]], int] = {}  # each is the highest of some (level, kind of size) pairs
        level_of: dict[int, int] = {}
        for buffer in sorted(range(len(offsets)), key=offsets.__getitem__):
            below = frozenset((level_of[other], kinds[other]) for other in overlapping[buffer] if other in level_of)
            level_of[buffer] = levels.setdefault(below, len(levels))
        self._levels = [*levels, frozenset((level, kinds[buffer]) for buffer, level in level_of.items())]
        self._by_buffer = picker([level_of[buffer] for buffer in range(len(offsets))])

    def pack(self, sizes: Sequence[int]) -> SlabOffsets:
        heights: list[int] = []
        for below in self._levels:
            heights.append(max([heights[level] + sizes[kind] for level, kind in below]) if below else 0)
        return SlabOffsets(self._by_buffer(heights), heights[-1])


class SlabPacker:
    """Searching for an arrangement is slow, so one is kept until new sizes make it wasteful.

    Buffers of one `kind` always have the same size, and sizes are given by kind.
    """

    def __init__(self, lifetimes: Sequence[Lifetime], kinds: Sequence[int]) -> None:
        self._lifetimes, self._kinds = lifetimes, kinds
        self._overlapping = _find_overlaps(lifetimes)
        self._crowds = [picker(crowd) for crowd in _distinct_crowds(lifetimes, self._overlapping, kinds)]
        self._stacking: _Stacking | None = None
        self._waste = 1.0  # the least that the last search could reach, over the peak of live bytes

    def peak_live_bytes(self, nbytes: Sequence[int]) -> int:
        return max([sum(crowd(nbytes)) for crowd in self._crowds], default=0)

    def pack(self, nbytes: Sequence[int]) -> SlabOffsets:
        sizes = list(map(align, nbytes))
        least = self.peak_live_bytes(sizes)
        kept = self._stacking and self._stacking.pack(sizes)
        if kept and kept.nbytes <= least * self._waste * _TOLERATED_WASTE:
            return kept
        offsets = self._search([sizes[kind] for kind in self._kinds], least, kept.offsets if kept else None)
        self._stacking = _Stacking(offsets, self._overlapping, self._kinds)
        found = self._stacking.pack(sizes)
        self._waste = found.nbytes / least if least else 1
        return found

    def _search(self, sizes: Sequence[int], least: int, best: Sequence[int] | None) -> Sequence[int]:
        for offsets in self._arrangements(sizes):
            if best is None or _height(offsets, sizes) < _height(best, sizes):
                best = offsets
            if _height(best, sizes) <= least * _TOLERATED_WASTE:
                break
        assert best is not None
        return best

    def _arrangements(self, sizes: Sequence[int]) -> Iterator[list[int]]:
        """Each order is tried, and then again with the buffers that ended up highest placed first."""
        orders = [sorted(range(len(sizes)), key=priority) for priority in self._priorities(sizes)]
        for _ in range(1 + min(_MAX_RETRIES, _RETRY_BUDGET // max(len(sizes), 1))):
            for order in orders:
                offsets = self._place_greedily(sizes, order)
                yield offsets
                height = _height(offsets, sizes)
                order.sort(key=lambda buffer: offsets[buffer] + sizes[buffer] < height)

    def _priorities(self, sizes: Sequence[int]) -> list[Callable[[int], tuple[int, ...]]]:
        """Orders in which to place the buffers. None is best for every model."""
        lives, live_bytes = self._lifetimes, _live_bytes(self._lifetimes, sizes)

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


class SlotPacker:
    """For plans with thousands of buffers alive at once. It reuses a place only for a buffer of the same kind."""

    def __init__(self, lifetimes: Sequence[Lifetime], kinds: Sequence[int]) -> None:
        self._slot_kinds: list[int] = []
        slots = [0] * len(lifetimes)
        in_use: dict[int, list[tuple[int, int]]] = defaultdict(list)  # for each kind, a heap of (last step, slot)
        for buffer in sorted(range(len(lifetimes)), key=lifetimes.__getitem__):
            life, heap = lifetimes[buffer], in_use[kinds[buffer]]
            if heap and heap[0][0] < life.first:
                slots[buffer] = heapq.heappop(heap)[1]
            else:
                slots[buffer] = len(self._slot_kinds)
                self._slot_kinds.append(kinds[buffer])
            heapq.heappush(heap, (life.last, slots[buffer]))
        self._lifetimes, self._kinds, self._by_buffer = lifetimes, kinds, picker(slots)

    def peak_live_bytes(self, nbytes: Sequence[int]) -> int:
        return max(_live_bytes(self._lifetimes, [nbytes[kind] for kind in self._kinds]), default=0)

    def pack(self, nbytes: Sequence[int]) -> SlabOffsets:
        starts = [0, *itertools.accumulate(align(nbytes[kind]) for kind in self._slot_kinds)]
        return SlabOffsets(self._by_buffer(starts), starts[-1])


def packer_for(lifetimes: Sequence[Lifetime], kinds: Sequence[int]) -> SlabPacker | SlotPacker:
    firsts, lasts = sorted(life.first for life in lifetimes), sorted(life.last for life in lifetimes)
    overlaps = sum(born - bisect.bisect_left(lasts, first) for born, first in enumerate(firsts))
    is_crowded = overlaps > max(_MAX_OVERLAPS, _MAX_OVERLAPS_PER_BUFFER * len(lifetimes))
    return (SlotPacker if is_crowded else SlabPacker)(lifetimes, kinds)


def _live_bytes(lifetimes: Sequence[Lifetime], sizes: Sequence[int]) -> list[int]:
    """At each step."""
    changes = [0] * (max((life.last for life in lifetimes), default=-2) + 2)
    for life, size in zip(lifetimes, sizes, strict=True):
        changes[life.first] += size
        changes[life.last + 1] -= size
    return list(itertools.accumulate(changes))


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


def _distinct_crowds(
    lifetimes: Sequence[Lifetime], overlapping: Sequence[Sequence[int]], kinds: Sequence[int]
) -> set[tuple[int, ...]]:
    """The kinds of the buffers that are alive together, as each step first touches some."""
    born_at = {life.first: buffer for buffer, life in enumerate(lifetimes)}
    return {
        tuple(sorted(kinds[other] for other in (buffer, *overlapping[buffer]) if lifetimes[other].first <= time))
        for time, buffer in born_at.items()
    }


def _height(offsets: Sequence[int], sizes: Sequence[int]) -> int:
    return max((offset + size for offset, size in zip(offsets, sizes, strict=True)), default=0)
