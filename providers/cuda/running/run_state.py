"""What one run at a time needs for itself: a stream, library handles, a slab, a staging block, and the graphs."""

from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from onnx_gpu._util import BoundedCache
from onnx_gpu.device.arena import ANY_STREAM, Block, Budget, align
from onnx_gpu.device.device import Device
from onnx_gpu.device.stream import ErrorRecord, Stream, Work
from onnx_gpu.device.transfer import host_bytes
from onnx_gpu.errors import OutOfMemory
from onnx_gpu.providers.cuda import launch
from onnx_gpu.providers.cuda.libraries.handles import LibraryHandles

_MAX_BUCKETS = 256
_GROWTH = 1.25  # a block that must grow gets this much more, since moving it costs every graph
_SPARE_STAGING_BYTES = 64 << 10  # for an attention mask that grows by a token in each run

# Each queued run holds a pinned block, so a caller who never waits is made to once this much is in flight.
_MAX_QUEUED_RUNS = 256
_MAX_QUEUED_BYTES = 512 << 20

_MAX_KEPT_PINNED_BYTES = 4 << 20  # any more goes back to the arena as soon as its run has finished


class Pinned:
    """A pinned block that serves one run at a time, and the views of it that prepared calls have made."""

    def __init__(self, block: Block) -> None:
        self.block, self.bytes = block, host_bytes(block).data
        self.words = self.bytes.cast("q")
        self.views: BoundedCache[Hashable, Any] = BoundedCache(_MAX_BUCKETS)


@dataclass
class Submission:
    """A bucket's launches at this state's addresses, and their graph once it has been captured."""

    issues: Sequence[launch.Issue]
    graph: launch.Graph | None = None


class RunState:
    def __init__(self, device: Device, budget: Budget) -> None:
        self._device, self._budget = device, budget
        self._spare_staging_bytes = min(_SPARE_STAGING_BYTES, budget.limit_bytes // 64)
        self.stream = Stream(device.id)
        self.handles = LibraryHandles(device)
        self.slab = self.staging = Block(0, 0)
        self._spare_pinned: list[Pinned] = []
        self.submissions: BoundedCache[Hashable, Submission] = BoundedCache(_MAX_BUCKETS)
        self._queued: deque[tuple[Work, int, Pinned | None]] = deque()
        self._queued_bytes = 0

    def begin(self, stream: Stream, slab_bytes: int, staging_bytes: int, is_exact: bool = False) -> None:
        """Make room for a run, and order it after the last one, which may have been on another stream."""
        queued = self._queued
        while queued:
            work, nbytes, pinned = queued[0]
            # Either reads its error record, before the block can serve another run.
            if not (work.is_sound or work.poll()):
                if not self._is_far_ahead():
                    queued[-1][0].fence.order_before(stream)
                    break
                work.finish()
            queued.popleft()
            self._queued_bytes -= nbytes
            if pinned:
                pinned.block.last_uses.clear()
                self._spare_pinned.append(pinned)
        if slab_bytes > self.slab.nbytes:
            held, self.slab = self.slab.nbytes, Block(0, 0)  # let go first, so that the arena can reuse it
            self.slab = self._replacement(held, slab_bytes)
        if staging_bytes > self.staging.nbytes:
            held, self.staging = self.staging.nbytes, Block(0, 0)
            self.staging = self._replacement(held, staging_bytes + (0 if is_exact else self._spare_staging_bytes))

    def drop_memory(self) -> None:
        """The blocks are sized for the largest run so far, which may be far more than this one needs."""
        self.submissions.clear()
        self.slab = self.staging = Block(0, 0)

    def end(
        self,
        stream: Stream,
        blocks: Sequence[Block],
        suspects: Sequence[Work],
        pinned: Pinned | None = None,
        record: ErrorRecord | None = None,
    ) -> Work:
        """Marks the end of what has been queued, so that its memory, its owners and its fault all wait for it."""
        work, nbytes = Work(stream, blocks, suspects, record), 0
        # The state's runs follow one another, so the latest stands for all.
        self.slab.last_uses[ANY_STREAM] = self.staging.last_uses[ANY_STREAM] = work.fence
        if pinned:
            pinned.block.last_uses[ANY_STREAM], nbytes = work.fence, pinned.block.nbytes
            self._queued_bytes += nbytes
        self._queued.append((work, nbytes, pinned if self._queued_bytes <= _MAX_KEPT_PINNED_BYTES else None))
        return work

    def take_pinned(self, nbytes: int) -> Pinned:
        """It comes back through `end`, or through `spare_pinned` once the device has finished with it."""
        if nbytes > _MAX_KEPT_PINNED_BYTES:
            return Pinned(self._device.allocate_pinned(align(nbytes)))
        while self._spare_pinned:
            if (pinned := self._spare_pinned.pop()).block.nbytes >= nbytes:
                return pinned
        return Pinned(self._device.allocate_pinned(1 << (nbytes - 1).bit_length()))

    def spare_pinned(self, pinned: Pinned) -> None:
        if pinned.block.nbytes <= _MAX_KEPT_PINNED_BYTES:
            self._spare_pinned.append(pinned)

    def _is_far_ahead(self) -> bool:
        return len(self._queued) >= _MAX_QUEUED_RUNS or (
            self._queued_bytes > _MAX_QUEUED_BYTES and len(self._queued) > 1
        )

    def _replacement(self, held: int, wanted: int) -> Block:
        self.submissions.clear()  # they hold the old addresses
        if wanted < held * _GROWTH:
            try:
                return self._device.allocate(int(held * _GROWTH), self._budget)
            except OutOfMemory:
                pass
        return self._device.allocate(wanted, self._budget)
