"""What one run at a time needs for itself: a stream, library handles, a slab, a staging block, and the graphs."""

from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

from onnx_gpu.device.arena import Block, Budget
from onnx_gpu.device.device import Device
from onnx_gpu.device.stream import Stream, Work
from onnx_gpu.errors import OutOfMemory
from onnx_gpu.providers.cuda import launch
from onnx_gpu.providers.cuda.libraries.handles import LibraryHandles

_MAX_BUCKETS = 256
_GROWTH = 1.25  # a block that must grow gets this much more, since moving it costs every graph
_SPARE_STAGING_BYTES = 64 << 10  # for an attention mask that grows by a token in each run

# Each queued run holds a pinned block, so a caller who never waits is made to once this much is in flight.
_MAX_QUEUED_RUNS = 256
_MAX_QUEUED_BYTES = 512 << 20

_MAX_KEPT_PINNED_BYTES = 4 << 20

_Staged = TypeVar("_Staged")


@dataclass
class Submission:
    """A bucket's launches at this state's addresses, and their graph once it has been captured."""

    issues: list[launch.Issue]
    graph: launch.Graph | None = None


class RunState:
    def __init__(self, device: Device, budget: Budget) -> None:
        self._device, self._budget = device, budget
        self._spare_staging_bytes = min(_SPARE_STAGING_BYTES, budget.limit_bytes // 64)
        self.stream = Stream(device.id)
        self.handles = LibraryHandles(device)
        self.slab = self.staging = Block(0, 0)
        self._pinned = Block(0, 0)
        self.staged: dict[Hashable, Any] = {}
        self._submissions: OrderedDict[Hashable, Submission] = OrderedDict()
        self._queued: deque[tuple[Work, int]] = deque()
        self._queued_bytes = 0

    def begin(self, stream: Stream, slab_bytes: int, staging_bytes: int, is_exact: bool = False) -> None:
        """Make room for a run, and order it after the last one, which may have been on another stream."""
        while self._queued and (self._is_far_ahead() or self._queued[0][0].event.done):
            self._queued[0][0].finish()
            self._queued_bytes -= self._queued.popleft()[1]
        if self._queued:
            self._queued[-1][0].order_before(stream)
        if slab_bytes > self.slab.nbytes:
            held, self.slab = self.slab.nbytes, Block(0, 0)  # let go first, so that the arena can reuse it
            self.slab = self._replacement(held, slab_bytes)
        if staging_bytes > self.staging.nbytes:
            held, self.staging = self.staging.nbytes, Block(0, 0)
            self.staging = self._replacement(held, staging_bytes + (0 if is_exact else self._spare_staging_bytes))

    def drop_memory(self) -> None:
        """The blocks are sized for the largest run so far, which may be far more than this one needs."""
        self._submissions.clear()
        self.staged.clear()
        self.slab = self.staging = Block(0, 0)

    def end(self, work: Work, pinned_bytes: int) -> None:
        self.slab.mark_used(work)
        self.staging.mark_used(work)
        self._queued.append((work, pinned_bytes))
        self._queued_bytes += pinned_bytes

    def submission_of(self, bucket: Hashable) -> Submission | None:
        if found := self._submissions.get(bucket):
            self._submissions.move_to_end(bucket)
        return found

    def remember(self, bucket: Hashable, submission: Submission) -> Submission:
        self._submissions[bucket] = submission
        if len(self._submissions) > _MAX_BUCKETS:
            self._submissions.popitem(last=False)
        return submission

    def staged_for(self, key: Hashable, pinned_bytes: int, stage: Callable[[Block], _Staged]) -> _Staged:
        """What `stage` makes of a pinned block, for a run that waits. A small block is kept, and the result with it."""
        if pinned_bytes > _MAX_KEPT_PINNED_BYTES:
            return stage(self._device.allocate_pinned(pinned_bytes))
        if pinned_bytes > self._pinned.nbytes:
            self._forget_pinned()
            self._pinned = self._device.allocate_pinned(1 << (pinned_bytes - 1).bit_length())
        if len(self.staged) >= _MAX_BUCKETS:
            del self.staged[next(iter(self.staged))]
        staged = self.staged[key] = stage(self._pinned)
        return staged

    def cut_short(self, work: Work) -> None:
        """Ends a run that was to wait but did not, so that its pinned block may still be in use."""
        self._forget_pinned()
        self.end(work, pinned_bytes=0)

    def _forget_pinned(self) -> None:
        self._pinned = Block(0, 0)
        self.staged.clear()

    def _is_far_ahead(self) -> bool:
        return len(self._queued) >= _MAX_QUEUED_RUNS or (
            self._queued_bytes > _MAX_QUEUED_BYTES and len(self._queued) > 1
        )

    def _replacement(self, held: int, wanted: int) -> Block:
        self._submissions.clear()  # they hold the old addresses
        self.staged.clear()
        if wanted < held * _GROWTH:
            try:
                return self._device.allocate(int(held * _GROWTH), self._budget)
            except OutOfMemory:
                pass
        return self._device.allocate(wanted, self._budget)
