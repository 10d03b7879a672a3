"""The arena's bookkeeping over made-up addresses, and its dealings with a device."""

import gc
from itertools import pairwise

import numpy as np
import pytest

from onnx_gpu.device.arena import ALIGNMENT, Allocator, ArenaStats, Budget
from onnx_gpu.device.device import get_arena, get_device
from onnx_gpu.device.stream import Stream, work_on
from onnx_gpu.device.tensor import DeviceTensor
from onnx_gpu.errors import InvalidArgument, OutOfMemory

MIB = 1 << 20


class FakeDriver:
    """Hands out adjacent chunks, so that merging across two of them would show."""

    def __init__(self) -> None:
        self.chunks: dict[int, int] = {}
        self.capacity = 64 * MIB
        self._next_address = MIB

    def reserve(self, nbytes: int) -> int:
        if sum(self.chunks.values()) + nbytes > self.capacity:
            raise OutOfMemory("the fake driver is full")
        address, self._next_address = self._next_address, self._next_address + nbytes
        self.chunks[address] = nbytes
        return address


class FakeFence:
    done = False

    def wait(self) -> None:
        self.done = True


def use_on_stream(block, stream_id: int) -> FakeFence:
    event = block.last_uses[stream_id] = FakeFence()
    return event


@pytest.fixture
def driver() -> FakeDriver:
    return FakeDriver()


@pytest.fixture
def arena(driver) -> Allocator:
    return Allocator("test memory", driver.reserve, driver.chunks.pop)


def test_statistics(arena):
    blocks = [arena.allocate(nbytes) for nbytes in (0, 257, 3 * MIB)]
    peak = 256 + 512 + 3 * MIB
    assert arena.stats() == ArenaStats(peak, 6 * MIB, peak, 3, 2, None)
    blocks.pop()
    assert arena.stats() == ArenaStats(768, 6 * MIB, peak, 3, 2, None)


def test_the_smallest_gap_that_fits_is_used(arena):
    blocks = [arena.allocate(nbytes) for nbytes in (4096, 256, 1024, 256)]
    small_gap = blocks[2].address
    del blocks[2], blocks[0]
    assert arena.allocate(1000).address == small_gap


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (0, 2, 1)])
def test_free_neighbours_merge(arena, order):
    blocks = {number: arena.allocate(MIB // 2) for number in range(3)}
    start = blocks[0].address
    for number in order:
        del blocks[number]
        arena.stats()
    assert arena.allocate(2 * MIB).address == start


def test_chunks_never_merge(arena):
    blocks = [arena.allocate(2 * MIB) for _ in range(2)]
    blocks.clear()
    arena.allocate(4 * MIB)
    assert arena.stats().driver_allocations == 3


def test_random_traffic_never_overlaps_and_leaks_nothing(arena, driver):
    random, blocks = np.random.default_rng(0), []
    for _ in range(1000):
        if len(blocks) > random.integers(40):
            del blocks[random.integers(len(blocks))]
        else:
            blocks.append(arena.allocate(int(2 ** random.uniform(0, 21))))
        extents = sorted((block.address, block.address + block.nbytes) for block in blocks)
        assert all(start % ALIGNMENT == 0 for start, _ in extents)
        assert all(end <= start for (_, end), (start, _) in pairwise(extents))
    blocks.clear()
    arena.shrink()
    assert (driver.chunks, arena.stats().in_use_bytes, arena.stats().reserved_bytes) == ({}, 0, 0)


def test_a_block_is_reused_only_after_its_last_use_on_every_stream(arena):
    block = arena.allocate(2 * MIB)
    address, events, others = block.address, [use_on_stream(block, 1), use_on_stream(block, 2)], []
    del block
    for event in events:
        others.append(arena.allocate(2 * MIB))
        assert others[-1].address != address
        event.done = True
    assert arena.allocate(2 * MIB).address == address


def test_a_block_is_recycled_at_once_only_for_the_one_stream_that_uses_it(arena):
    budget = Budget(MIB)
    block = arena.allocate(1000, budget)
    address, event = block.address, use_on_stream(block, 1)
    assert arena.allocate(1000, budget, 1).address != address
    del block
    for asked in (1000, budget, 2), (999, budget, 1), (1000, Budget(MIB), 1), (1000, budget):
        assert arena.allocate(*asked).address != address
    assert arena.allocate(1000, budget, 1).address == address
    assert arena.allocate(1000).address != address  # it was dropped unused, so it still waits for the earlier work
    event.done = True
    assert arena.stats().in_use_bytes == budget.in_use_bytes == 0


@pytest.mark.parametrize("other_use", [lambda block: use_on_stream(block, 2), lambda block: block.mark_lent(FakeFence)])
def test_a_block_that_another_stream_or_library_uses_is_not_recycled(arena, other_use):
    budget = Budget(MIB)
    block = arena.allocate(1000, budget)
    address = block.address
    use_on_stream(block, 1)
    other_use(block)
    del block
    assert arena.allocate(1000, budget, 1).address != address


def test_shrink_waits_for_the_device_and_keeps_chunks_in_use(arena, driver):
    kept, dropped = arena.allocate(100), arena.allocate(4 * MIB)
    event = use_on_stream(dropped, 1)
    del dropped
    assert arena.shrink() == 4 * MIB
    assert event.done
    assert list(driver.chunks) == [kept.address]


def test_the_limit_holds_and_the_cache_gives_way_first(arena):
    arena.limit = 5 * MIB
    block = arena.allocate(4 * MIB)
    with pytest.raises(OutOfMemory, match=r"out of test memory: 2,097,152 more .* its limit is 5,242,880"):
        arena.allocate(2 * MIB)
    use_on_stream(block, 1)
    del block
    assert arena.allocate(5 * MIB).nbytes == arena.stats().reserved_bytes == 5 * MIB


def test_lowering_the_limit_frees_only_the_cache(arena):
    kept = arena.allocate(2 * MIB)
    arena.allocate(4 * MIB)
    arena.limit = 0
    assert arena.stats().reserved_bytes == kept.nbytes


@pytest.mark.parametrize("limit", [-1, 1.5, "1GB"])
def test_a_bad_limit(arena, limit):
    with pytest.raises(InvalidArgument, match="number of bytes or None"):
        arena.limit = limit


@pytest.mark.parametrize("limit", [None, 1000 * MIB])
def test_a_full_driver_is_named_as_the_cause(arena, limit):
    arena.limit = limit
    with pytest.raises(OutOfMemory, match="the driver has no more"):
        arena.allocate(65 * MIB)


def test_a_budget_limits_its_own_blocks_alone(arena):
    budget = Budget(1024)
    _other, block = arena.allocate(MIB), arena.allocate(1000, budget)
    with pytest.raises(OutOfMemory, match="gpu_mem_limit allows 1,024"):
        arena.allocate(1, budget)
    use_on_stream(block, 1)
    del block
    assert arena.allocate(512, budget).nbytes == budget.in_use_bytes


@pytest.mark.cuda
def test_more_than_the_card_has():
    with pytest.raises(OutOfMemory, match="out of memory on GPU 0"):
        DeviceTensor.empty([get_device().properties.memory_bytes + 1], np.uint8)
    assert DeviceTensor.from_numpy([3]).numpy() == [3]


def settled_bytes_in_use() -> int:
    gc.collect()
    get_arena().shrink()
    return get_arena().stats().in_use_bytes


@pytest.mark.cuda
def test_a_block_that_dies_in_a_reference_cycle_keeps_its_events():
    before = settled_bytes_in_use()
    cycle = [get_device().allocate(100)]
    work_on(Stream(), cycle)
    cycle.append(cycle)
    del cycle
    assert settled_bytes_in_use() == before


@pytest.mark.cuda
def test_dropping_a_stream_with_unfinished_work_leaks_nothing():
    before = settled_bytes_in_use()
    DeviceTensor.from_numpy(np.ones(4)).copy(stream=Stream())
    assert settled_bytes_in_use() == before
