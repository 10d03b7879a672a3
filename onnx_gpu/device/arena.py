"""A caching allocator that reuses memory only after the device has finished with it."""

from __future__ import annotations

import abc
import bisect
import operator
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from onnx_gpu.device import health
from onnx_gpu.errors import InvalidArgument, OnnxGpuError, OutOfMemory

if TYPE_CHECKING:
    from onnx_gpu.device.stream import Fence, Stream, StreamId, Work

ALIGNMENT = 256  # what cuBLASLt assumes unless told otherwise
_CHUNK_GRANULE = 2 << 20  # the driver's page size: it would round a smaller request up anyway
_MAX_OUTGROWN_BYTES = 64 << 20  # giving memory back waits for the device, so a little is left alone
_MAX_QUARANTINED_BYTES = 256 << 20  # taking it back waits for the device too
_MAX_QUARANTINED_BLOCKS = 1024  # each holds on to events
_STREAMS_BEFORE_PRUNING = 32
_MAX_RECYCLING_SEARCH = 64
_fit_order = operator.attrgetter("nbytes", "address")
ANY_STREAM = None  # among a block's last uses, the key of one whose stream does not matter


def align(nbytes: int, alignment: int = ALIGNMENT) -> int:
    return -(-nbytes // alignment) * alignment


@dataclass(frozen=True)
class ArenaStats:
    """`reserved_bytes` is what the arena holds from the driver; the part not in use is cached."""

    in_use_bytes: int
    reserved_bytes: int
    peak_in_use_bytes: int
    allocations: int
    driver_allocations: int
    limit_bytes: int | None


@dataclass(eq=False)
class Budget:
    """One user's share of an arena."""

    limit_bytes: int
    in_use_bytes: int = 0


class Hoarder(Protocol):
    """A user of an arena that keeps memory only to be faster next time."""

    budget: Budget

    def drop_idle_memory(self) -> None:
        """Called under the arena's lock, from any thread."""


@dataclass(eq=False, slots=True)
class _Span:
    """A stretch of one driver allocation, linked to its neighbours so that free ones can merge."""

    address: int
    nbytes: int
    before: _Span | None = None
    after: _Span | None = None
    is_free: bool = True
    asked_bytes: int | None = None  # unless it may not be recycled
    budget: Budget | None = None
    is_lent: bool = False  # to another library, which may use it on any stream
    fence_borrower: Callable[[], Fence] | None = None  # if it is lent for use on the default stream


class LastUses(dict["StreamId | None", "Fence"]):
    """For each stream, the end of its latest work on something."""

    __slots__ = ()

    def order_before(self, stream: Stream) -> None:
        for fence in [*self.values()]:
            fence.order_before(stream)

    def forget_finished(self) -> None:
        """A fence keeps its stream alive, and weights would collect those of a caller who makes one for each run."""
        with suppress(OnnxGpuError):  # the marking must not fail halfway
            for stream_id, fence in list(self.items()):
                if fence.done and (removed := self.pop(stream_id, fence)) is not fence:
                    self.setdefault(stream_id, removed)  # another thread has just used that stream again


class Block:
    """Memory that queued work may still be using. An arena takes its blocks back when they are collected."""

    def __init__(
        self,
        address: int,
        nbytes: int,
        owner: object = None,
        read_only: bool = False,
        uses: LastUses | None = None,
        lease: tuple[deque[_Span], _Span] | None = None,  # with the queue that takes it back
    ) -> None:
        self.address = address
        self.nbytes = nbytes
        self.owner = owner
        self.read_only = read_only
        self.last_uses = LastUses() if uses is None else uses
        self.last_write: Work | None = None
        self._lease = lease
        self._whole: Block | None = None

    def split(self, count: int, nbytes: int) -> list[Block]:
        """Blocks that are written and read on their own. The memory goes back when the last of them does."""
        stride = align(nbytes)
        pieces = [Block(self.address + number * stride, nbytes, uses=self.last_uses) for number in range(count)]
        for piece in pieces:
            piece._whole = self
        return pieces

    def mark_written(self, work: Work) -> None:
        self.last_write = work
        mark_used([self], work.fence)

    def mark_lent(self, fence_borrower: Callable[[], Fence] | None) -> None:
        """Another library has the address, and may still have work queued when it lets go.

        Before the memory is reused, the arena waits for a fence from `fence_borrower`, or else for the whole device.
        """
        if lease := (self._whole or self)._lease:
            _, span = lease
            span.asked_bytes = None
            span.is_lent |= fence_borrower is None
            span.fence_borrower = fence_borrower or span.fence_borrower

    def __del__(self) -> None:
        # Only a queue is touched: this can run under the arena's lock, or during a capture.
        if self._lease:
            retired, span = self._lease
            retired.append(span)


def mark_used(blocks: Iterable[Block], fence: Fence, owners: object = None) -> object:
    """Gives `owners` together with those of the blocks, which must stay alive until the fence is done."""
    stream_id = fence.stream_id
    for block in blocks:
        uses = block.last_uses
        uses[stream_id] = fence
        if len(uses) > _STREAMS_BEFORE_PRUNING:
            uses.forget_finished()
        if block.owner is not None:
            owners = owners, block.owner
    return owners


class Arena(abc.ABC):
    """The memory that onnx_gpu holds on one GPU."""

    limit: int | None = None  # the most bytes that it may hold from the driver. Lowering it frees only what is cached

    @abc.abstractmethod
    def stats(self) -> ArenaStats: ...

    @abc.abstractmethod
    def shrink(self) -> int:
        """Give every wholly unused chunk back to the driver, and return the number of bytes."""


class Allocator(Arena):
    """Best-fit allocation from chunks that are kept until `shrink`."""

    def __init__(
        self,
        name: str,
        reserve: Callable[[int], int],
        unreserve: Callable[[int], None],
        staging: Allocator | None = None,
        wait_for_device: Callable[[], None] | None = None,
    ) -> None:
        """`staging` is the arena of pinned memory that shrinks along with this one.

        `wait_for_device` is needed only if blocks are lent.
        """
        self._wait_for_device = wait_for_device
        self._quarantined: list[_Span] = []  # lent and retired, and waiting for the device to be idle once
        self._staging = staging
        self._name = name
        self._reserve = reserve
        self._unreserve = unreserve
        self._lock = threading.Lock()
        self._hoarders: weakref.WeakSet[Hoarder] = weakref.WeakSet()
        self._free: list[_Span] = []  # sorted by `_fit_order`
        self._retired: deque[_Span] = deque()
        # Held here, or a block that dies in a reference cycle would have its events destroyed before it is retired.
        self._last_uses: dict[_Span, LastUses] = {}
        self._limit: int | None = None
        self._in_use = self._reserved = self._peak = self._allocations = self._driver_allocations = 0

    @property
    def limit(self) -> int | None:
        return self._limit

    @limit.setter
    def limit(self, nbytes: int | None) -> None:
        if nbytes is not None and (not isinstance(nbytes, int) or nbytes < 0):
            raise InvalidArgument(f"an arena's limit must be a number of bytes or None, not {nbytes!r}")
        self._limit = nbytes
        if nbytes is not None and self._reserved > nbytes:
            self.shrink()

    def stats(self) -> ArenaStats:
        health.check()
        with self._lock:
            self._reclaim(wait=False)
            return ArenaStats(
                self._in_use, self._reserved, self._peak, self._allocations, self._driver_allocations, self._limit
            )

    def shrink(self) -> int:
        health.check()
        with self._lock:
            return self._shrink()

    def _shrink(self) -> int:
        self._reclaim(wait=True)
        freed = self._give_back(self._unused_chunks())
        if self._staging:
            self._staging.shrink()
        return freed

    def trim(self, seconds: float, may_free_within: Callable[[float], AbstractContextManager[bool]]) -> None:
        """A `shrink` for finalizers. It waits for no fence, and gives up on the lock, which its thread may hold."""
        if self._lock.acquire(timeout=seconds):
            try:
                self._reclaim(wait=False)
                with may_free_within(seconds) as may_free:
                    if may_free:
                        self._give_back(self._unused_chunks())
            finally:
                self._lock.release()

    def add_hoarder(self, hoarder: Hoarder) -> None:
        with self._lock:
            self._hoarders.add(hoarder)

    def relieve(self) -> None:
        """Give the driver all that can be spared."""
        with self._lock:
            self._drop_idle_memory()
            self._shrink()

    def _drop_idle_memory(self, budget: Budget | None = None) -> None:
        for hoarder in list(self._hoarders):
            if budget in (None, hoarder.budget):
                hoarder.drop_idle_memory()

    def _unused_chunks(self) -> list[_Span]:
        return [span for span in self._free if span.before is None and span.after is None]

    def _give_back(self, chunks: list[_Span]) -> int:
        for span in chunks:
            self._unreserve(span.address)
            self._take_from_free_list(span)
            self._reserved -= span.nbytes
        return sum(span.nbytes for span in chunks)

    def allocate(self, nbytes: int, budget: Budget | None = None, stream_id: StreamId | None = None) -> Block:
        """For work on the stream `stream_id`, it may give a block that has been let go and only that stream still uses.

        The stream's order then stands in for a wait, so a loop of queued runs needs few blocks for its outputs.
        """
        with self._lock:
            if stream_id and len(retired := self._retired) <= _MAX_RECYCLING_SEARCH:
                for span in [*retired]:
                    uses = self._last_uses[span]
                    if span.asked_bytes == nbytes and span.budget is budget and len(uses) == 1 and stream_id in uses:
                        retired.remove(span)
                        self._allocations += 1
                        return Block(span.address, nbytes, None, False, uses, (retired, span))
            wanted = align(max(nbytes, 1))
            self._reclaim(wait=False)
            if budget and budget.in_use_bytes + wanted > budget.limit_bytes:
                self._check_budget(budget, wanted)
            if self._quarantined and self._is_quarantine_full(wanted):
                self._end_quarantine()
            span = self._best_fit(wanted) or self._grow(wanted)
            self._take_from_free_list(span)
            self._split(span, wanted)
            span.is_free, span.budget, span.asked_bytes = False, budget, nbytes
            if budget:
                budget.in_use_bytes += wanted
            self._in_use += wanted
            self._peak = max(self._peak, self._in_use)
            self._allocations += 1
            block = Block(span.address, nbytes, lease=(self._retired, span))
            self._last_uses[span] = block.last_uses
            return block

    def charge(self, budget: Budget, nbytes: int) -> None:
        """For memory that another budget's user allocated, and this one uses for as long as it lives."""
        with self._lock:
            if budget.in_use_bytes + nbytes > budget.limit_bytes:
                self._check_budget(budget, nbytes)
            budget.in_use_bytes += nbytes

    def _check_budget(self, budget: Budget, wanted: int) -> None:
        self._reclaim(wait=True)
        if budget.in_use_bytes + wanted > budget.limit_bytes:
            self._drop_idle_memory(budget)
            self._reclaim(wait=True)
        if budget.in_use_bytes + wanted > budget.limit_bytes:
            raise OutOfMemory(
                f"out of {self._name}: {wanted:,} more bytes are wanted, the session holds "
                f"{budget.in_use_bytes:,}, and its gpu_mem_limit allows {budget.limit_bytes:,}"
            )

    def _best_fit(self, nbytes: int) -> _Span | None:
        position = bisect.bisect_left(self._free, (nbytes, 0), key=_fit_order)
        return self._free[position] if position < len(self._free) else None

    def _is_quarantine_full(self, wanted: int) -> bool:
        return len(self._quarantined) >= _MAX_QUARANTINED_BLOCKS or (
            self._best_fit(wanted) is None and sum(span.nbytes for span in self._quarantined) > _MAX_QUARANTINED_BYTES
        )

    def _grow(self, wanted: int) -> _Span:
        # Every unused chunk is too small for this request. As sizes keep growing, such chunks would pile up.
        outgrown = self._unused_chunks()
        if sum(span.nbytes for span in outgrown) > max(_MAX_OUTGROWN_BYTES, 2 * wanted):
            self._give_back(outgrown)
        span = self._reserve_chunk(align(wanted, _CHUNK_GRANULE))
        if span is None:
            self._shrink()
            span = self._best_fit(wanted) or self._reserve_chunk(wanted)
        if span is None and self._hoarders:  # last, since it costs them their graphs
            self._drop_idle_memory()
            self._shrink()
            span = self._best_fit(wanted) or self._reserve_chunk(wanted)
        if span is None:
            is_limited = self._limit is not None and self._reserved + wanted > self._limit
            allowed = f"its limit is {self._limit:,}" if is_limited else "the driver has no more"
            raise OutOfMemory(
                f"out of {self._name}: {wanted:,} more bytes are wanted, the arena holds {self._reserved:,} "
                f"({self._in_use:,} in use), and {allowed}"
            )
        return span

    def _reserve_chunk(self, nbytes: int) -> _Span | None:
        if self._limit is not None and self._reserved + nbytes > self._limit:
            return None
        try:
            span = _Span(self._reserve(nbytes), nbytes)
        except OutOfMemory:
            return None
        self._reserved += nbytes
        self._driver_allocations += 1
        bisect.insort(self._free, span, key=_fit_order)
        return span

    def _split(self, span: _Span, nbytes: int) -> None:
        if span.nbytes == nbytes:
            return
        rest = _Span(span.address + nbytes, span.nbytes - nbytes, span, span.after)
        if span.after:
            span.after.before = rest
        span.nbytes, span.after = nbytes, rest
        bisect.insort(self._free, rest, key=_fit_order)

    def _reclaim(self, wait: bool) -> None:
        for _ in range(len(self._retired)):
            span = self._retired[0]  # it stays there until nothing more can fail
            if span.is_lent:
                self._quarantined.append(self._retired.popleft())
                continue
            if span.fence_borrower:
                self._last_uses[span][ANY_STREAM], span.fence_borrower = span.fence_borrower(), None
            for fence in self._last_uses[span].values():
                if wait:
                    fence.wait()
                if not fence.done:
                    self._retired.rotate(-1)
                    break
            else:
                del self._last_uses[self._retired.popleft()]
                self._release(span)
        if wait and self._quarantined:
            self._end_quarantine()

    def _end_quarantine(self) -> None:
        assert self._wait_for_device is not None
        self._wait_for_device()
        while self._quarantined:
            span = self._quarantined.pop()
            span.is_lent, span.fence_borrower = False, None
            del self._last_uses[span]
            self._release(span)

    def _release(self, span: _Span) -> None:
        """The device has finished with `span`: from here on, its bytes can be handed out again."""
        self._in_use -= span.nbytes
        if span.budget:
            span.budget.in_use_bytes -= span.nbytes
        span.is_free, span.budget = True, None
        if span.after and span.after.is_free:
            self._take_from_free_list(span.after)
            _merge(span, span.after)
        if span.before and span.before.is_free:
            self._take_from_free_list(span.before)
            span = _merge(span.before, span)
        bisect.insort(self._free, span, key=_fit_order)

    def _take_from_free_list(self, span: _Span) -> None:
        del self._free[bisect.bisect_left(self._free, _fit_order(span), key=_fit_order)]


def _merge(first: _Span, second: _Span) -> _Span:
    first.nbytes += second.nbytes
    first.after = second.after
    if second.after:
        second.after.before = first
    return first
