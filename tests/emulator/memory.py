"""Device and pinned memory, which are both the host's own, and the record of which bytes are in use."""

import bisect
import ctypes
import mmap
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TypeVar

from onnx_gpu.providers.cuda.launch import Region
from tests.emulator.faults import EmulatorFault

POISON = 0xFF  # NaN in every float type

# Only the ends of anything larger than twice this are poisoned, so that a huge allocation stays untouched pages.
_MAX_POISONED_AT_AN_END = 128 << 20
_MAP_NORESERVE = 0x4000

_address = attrgetter("address")


@dataclass(frozen=True)
class Lease:
    """Bytes that have an owner. `serial` tells it from an earlier owner of the same address."""

    address: int
    nbytes: int
    serial: int


@dataclass
class Allocation:
    """What the driver handed out. It is one lease until an arena divides it into blocks."""

    address: int
    nbytes: int
    device: int | None  # None for pinned memory
    mapping: mmap.mmap
    leases: list[Lease] = field(default_factory=list)  # by address
    belongs_to_arena: bool = False


_Extent = TypeVar("_Extent", Lease, Allocation)


class Memory:
    def __init__(self) -> None:
        self._allocations: list[Allocation] = []  # by address
        self.last_serial = 0

    def bytes_allocated(self, device: int | None) -> int:
        return sum(allocation.nbytes for allocation in self._allocations if allocation.device == device)

    def allocate(self, nbytes: int, device: int | None) -> int:
        mapping = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
        allocation = Allocation(ctypes.addressof(ctypes.c_char.from_buffer(mapping)), nbytes, device, mapping)
        self._add_lease(allocation, allocation.address, nbytes)
        bisect.insort(self._allocations, allocation, key=_address)
        return allocation.address

    def free(self, allocation: Allocation) -> None:
        # A new list, since a finalizer may free memory in the middle of a search.
        self._allocations = [each for each in self._allocations if each is not allocation]
        allocation.mapping.close()

    def find(self, address: int) -> Allocation | None:
        return _containing(self._allocations, address)

    def start_block(self, allocation: Allocation, address: int, nbytes: int) -> None:
        if not allocation.belongs_to_arena:
            allocation.belongs_to_arena = True
            allocation.leases.clear()
        self._add_lease(allocation, address, nbytes)

    def end_block(self, allocation: Allocation, address: int) -> None:
        del allocation.leases[bisect.bisect_left(allocation.leases, address, key=_address)]

    def check_live(self, region: Region, device: int, queued_at: int) -> None:
        """`queued_at` was `last_serial` when the work was queued: a later lease is not the one that it meant."""
        where = f"{region.nbytes} bytes at {region.address:#x}"
        allocation = self.find(region.address)
        if allocation is None:
            raise EmulatorFault(f"use after free, or of memory that CUDA never allocated: {where}")
        lease = _containing(allocation.leases, region.address)
        if lease is None:
            raise EmulatorFault(f"use after free: {where} are in no live block")
        if lease.serial > queued_at:
            raise EmulatorFault(f"use after free: {where} were given to a new owner after the work was queued")
        if region.address + region.nbytes > lease.address + lease.nbytes:
            raise EmulatorFault(f"{where} run past the end of their block of {lease.nbytes} at {lease.address:#x}")
        if allocation.device not in (None, device):
            raise EmulatorFault(f"{where} are on GPU {allocation.device}, but the work runs on GPU {device}")

    def live_regions(self, device: int, queued_at: int) -> Iterator[Region]:
        for allocation in self._allocations:
            if allocation.device in (None, device):
                leases = (lease for lease in allocation.leases if lease.serial <= queued_at)
                yield from (Region(lease.address, lease.nbytes, True, True) for lease in leases)

    def _add_lease(self, allocation: Allocation, address: int, nbytes: int) -> None:
        self.last_serial += 1
        bisect.insort(allocation.leases, Lease(address, nbytes, self.last_serial), key=_address)


def poison(address: int, nbytes: int) -> None:
    head = min(nbytes, _MAX_POISONED_AT_AN_END)
    tail = min(nbytes - head, _MAX_POISONED_AT_AN_END)
    ctypes.memset(address, POISON, head)
    ctypes.memset(address + nbytes - tail, POISON, tail)


def _containing(extents: list[_Extent], address: int) -> _Extent | None:
    position = bisect.bisect_right(extents, address, key=_address) - 1
    if position >= 0 and address < extents[position].address + extents[position].nbytes:
        return extents[position]
    return None
