"""All that a capture freezes: slab offsets, grids and library plans. Shapes that share a layout share a graph."""

import operator
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakValueDictionary

from onnx_gpu.device.arena import align
from onnx_gpu.device.device import Device
from onnx_gpu.providers.cuda.libraries.calls import BoundCall
from onnx_gpu.providers.cuda.planning.call_groups import CallGroups
from onnx_gpu.providers.cuda.planning.memory_plan import SlabLayout
from onnx_gpu.providers.cuda.planning.plan import Plan
from onnx_gpu.providers.cuda.sizes.compiled import compile_sizes

# Enough blocks to fill the GPU this many times over even out their run times. More only cost scheduling.
_MAX_WAVES = 8

# A growing size gets a power of two as its capacity. With the headroom, sizes that are a token apart get the same one.
_HEADROOM = 1.25
_LEAST_CAPACITIES = (256, 1)  # the first that is affordable
_MOST_WASTE = 2 * _HEADROOM
_FREE_BYTES = 4 << 20  # too little to count as waste
_FREE_BLOCKS = 256  # likewise, for each grid
_MAX_ROOMY_LAYOUTS = 16

# Once this many shapes have come, a length is rounded up to the first of these steps that adds few enough rows.
_SHAPES_BEFORE_PADDING = 4
_LENGTH_STEPS = (32, 16, 8, 4, 2)
_FREE_ROWS, _PADDED_SHARE, _MOST_PADDED_ROWS = 32, 1 / 8, 256


class Needs(NamedTuple):
    library_sizes: tuple[int, ...]
    nbytes: tuple[int, ...]  # for each of the plan's `activation_sizes`
    blocks: tuple[int, ...]  # for each of its `grids`


class Layout:
    def __init__(self, room: Needs, slab: SlabLayout, calls: list[BoundCall]) -> None:
        self.room, self.slab, self.calls = room, slab, calls
        self.workspace_bytes: int = max([call.plan.workspace_bytes for call in calls], default=0)
        self.slab_bytes = slab.nbytes + self.workspace_bytes  # the workspace lies after the activations
        self.has_run = False


class Layouts:
    """A layout is exact, but for two cases in which one with room to spare serves many shapes.

    Sizes that no library sees may grow, as a key/value cache does. And lengths may keep changing, as an encoder's do,
    where libraries see only the number of rows: they then multiply a few more, which nothing reads.
    """

    def __init__(self, plan: Plan, calls: CallGroups, device: Device, most_spare_bytes: int) -> None:
        self._plan, self._calls, self._most_spare_bytes = plan, calls, most_spare_bytes
        self._evaluate = compile_sizes((calls.sizes, plan.activation_sizes, [blocks for blocks, _ in plan.grids]))
        self._block_limits = [block_limit(device, threads) for _, threads in plan.grids]
        self._by_room: WeakValueDictionary[Needs, Layout] = WeakValueDictionary()
        self._roomy: deque[Layout] = deque(maxlen=_MAX_ROOMY_LAYOUTS)
        self._first_sizes: Sequence[int] = ()
        self._shape_count = 0
        self._latest: tuple[Sequence[int], Layout] | None = None

    def layout_for(self, sizes: Sequence[int]) -> Layout:
        needs = self._needs(sizes)
        layout = self._roomy_enough(needs) or self._grown(sizes, needs)
        if layout is None:
            layout = self._with_room(self._padded(sizes, needs))
        self._first_sizes, self._latest = self._first_sizes or sizes, (sizes, layout)
        self._shape_count += 1
        return layout

    def exact(self, sizes: Sequence[int]) -> Layout:
        """For when memory is short."""
        return self._with_room(self._needs(sizes))

    def forget(self) -> None:
        """For when the library plans that they hold may no longer be used."""
        self._by_room.clear()
        self._roomy.clear()
        self._latest = None

    def _with_room(self, room: Needs) -> Layout:
        layout = self._by_room.get(room)
        if layout is None:
            slab = self._plan.slab_planner.lay_out(room.nbytes)
            layout = self._by_room[room] = Layout(room, slab, self._calls.bind(room.library_sizes))
        return layout

    def _needs(self, sizes: Sequence[int]) -> Needs:
        library_sizes, nbytes, blocks = self._evaluate(sizes)
        return Needs(library_sizes, nbytes, tuple([max(count, 1) for count in map(min, blocks, self._block_limits)]))

    def _roomy_enough(self, needs: Needs) -> Layout | None:
        alike = [layout for layout in self._roomy if layout.room.library_sizes == needs.library_sizes]
        fitting = [layout for layout in alike if _holds(layout.room, needs) and self._affords(layout.room, needs)]
        return min(fitting, key=lambda layout: (layout.slab.nbytes, layout.room.blocks), default=None)

    def _grown(self, sizes: Sequence[int], needs: Needs) -> Layout | None:
        if self._latest is None:
            return None
        earlier_sizes, earlier = self._latest
        if earlier.room.library_sizes != needs.library_sizes or any(map(operator.lt, sizes, earlier_sizes)):
            return None
        for least in _LEAST_CAPACITIES:
            pairs = zip(sizes, earlier_sizes, strict=True)
            room = self._room([size if size == before else _capacity(size, least) for size, before in pairs], needs)
            if room == needs:  # what grows is only read by kernels, as a loop's counter is
                return None
            if room and self._affords(room, needs):
                layout = Layout(room, self._plan.slab_planner.lay_out(room.nbytes), earlier.calls)
                layout.has_run = earlier.has_run  # its kernels and library plans have, so it can be captured at once
                self._roomy.append(layout)
                return layout
        return None

    def _padded(self, sizes: Sequence[int], needs: Needs) -> Needs:
        if self._shape_count < _SHAPES_BEFORE_PADDING or not any(self._calls.counts_rows):
            return needs
        varying = [size if size != first else 0 for size, first in zip(sizes, self._first_sizes, strict=True)]
        length = max(varying)
        for step in _LENGTH_STEPS if length > 0 else ():
            rounded = align(length, step)
            capacities = [rounded if own == length else size for size, own in zip(sizes, varying, strict=True)]
            if self._plan.guards_hold(capacities) and self._only_adds_rows(room := self._needs(capacities), needs):
                return room
        return needs

    def _only_adds_rows(self, room: Needs, needs: Needs) -> bool:
        for counts_rows, given, needed in zip(
            self._calls.counts_rows, room.library_sizes, needs.library_sizes, strict=True
        ):
            allowed = max(_FREE_ROWS, min(needed * _PADDED_SHARE, _MOST_PADDED_ROWS)) if counts_rows else 0
            if not 0 <= given - needed <= allowed:
                return False
        return _holds(room, needs) and self._affords(room, needs)

    def _room(self, capacities: Sequence[int], needs: Needs) -> Needs | None:
        """The capacities may break the plan's guards, and a size may shrink as they grow."""
        try:
            _, nbytes, blocks = self._needs(capacities)
        except (ArithmeticError, ValueError):
            return None
        return Needs(needs.library_sizes, tuple(map(max, nbytes, needs.nbytes)), tuple(map(max, blocks, needs.blocks)))

    def _affords(self, room: Needs, needs: Needs) -> bool:
        held, needed = map(self._plan.slab_planner.peak_live_bytes, (room.nbytes, needs.nbytes))
        return (
            held - needed <= self._most_spare_bytes
            and held <= _MOST_WASTE * needed + _FREE_BYTES
            and sum(room.blocks) <= _MOST_WASTE * sum(needs.blocks) + _FREE_BLOCKS * len(needs.blocks)
        )


def _holds(room: Needs, needs: Needs) -> bool:
    return all(map(operator.ge, room.nbytes + room.blocks, needs.nbytes + needs.blocks))


def _capacity(size: int, least: int) -> int:
    return max(1 << (int(size * _HEADROOM) - 1).bit_length(), least)


def block_limit(device: Device, threads: int) -> int:
    properties = device.properties
    return _MAX_WAVES * properties.multiprocessors * max(properties.threads_per_multiprocessor // threads, 1)
