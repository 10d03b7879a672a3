"""What one run at a time needs for itself: a stream, library handles, a slab, a staging block, and the graphs."""

from collections import OrderedDict, deque
from collections.abc import Hashable, Sequence

from onnx_gpu.device.arena import Block, Budget
from onnx_gpu.device.device import Device
from onnx_gpu.device.stream import Stream, Work
from onnx_gpu.errors import OutOfMemory
from onnx_gpu.providers.cuda import launch
from onnx_gpu.providers.cuda.libraries.handles import LibraryHandles

_MAX_GRAPHS = 256
_GROWTH = 1.25  # a block that must grow gets this much more, since moving it costs every graph

# Each queued run holds a pinned block, so a caller who never waits is made to once this much is in flight.
_MAX_QUEUED_RUNS = 256
_MAX_QUEUED_BYTES = 512 << 20


class RunState:
    def __init__(self, device: Device, budget: Budget) -> None:
        self._device, self._budget = device, budget
        self.stream = Stream(device.id)
        self.handles = LibraryHandles(device)
        self.slab = self.staging = Block(0, 0)
        self._graphs: OrderedDict[Hashable, launch.Graph] = OrderedDict()
        self._queued: deque[tuple[Work, int]] = deque()
        self._queued_bytes = 0

    def begin(self, stream: Stream, slab_bytes: int, staging_bytes: int) -> None:
        """Make room for a run, and order it after the last one, which may have been on another stream."""
        while self._queued and (self._is_far_ahead() or self._queued[0][0].event.done):
            work, nbytes = self._queued.popleft()
            work.finish()
            self._queued_bytes -= nbytes
        if self._queued:
            self._queued[-1][0].order_before(stream)
        if slab_bytes > self.slab.nbytes:
            held, self.slab = self.slab.nbytes, Block(0, 0)  # let go first, so that the arena can reuse it
            self.slab = self._replacement(held, slab_bytes)
        if staging_bytes > self.staging.nbytes:
            held, self.staging = self.staging.nbytes, Block(0, 0)
            self.staging = self._replacement(held, staging_bytes)

    def end(self, work: Work, pinned_bytes: int) -> None:
        self.slab.mark_used(work)
        self.staging.mark_used(work)
        self._queued.append((work, pinned_bytes))
        self._queued_bytes += pinned_bytes

    def graph_of(self, key: Hashable) -> launch.Graph | None:
        if key in self._graphs:
            self._graphs.move_to_end(key)
        return self._graphs.get(key)

    def capture(self, key: Hashable, launches: Sequence[launch.Launch]) -> launch.Graph:
        # On the state's own stream whichever the run uses: a caller's may be the default one, which cannot capture.
        graph = self._graphs[key] = launch.Graph(launches, self.stream)
        if len(self._graphs) > _MAX_GRAPHS:
            self._graphs.popitem(last=False)
        return graph

    def _is_far_ahead(self) -> bool:
        return len(self._queued) >= _MAX_QUEUED_RUNS or (
            self._queued_bytes > _MAX_QUEUED_BYTES and len(self._queued) > 1
        )

    def _replacement(self, held: int, wanted: int) -> Block:
        self._graphs.clear()  # they hold the old addresses
        if wanted < held * _GROWTH:
            try:
                return self._device.allocate(int(held * _GROWTH), self._budget)
            except OutOfMemory:
                pass
        return self._device.allocate(wanted, self._budget)
